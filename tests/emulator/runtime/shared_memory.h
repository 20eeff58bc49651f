// The shared memory of a cluster's blocks, and the copies into it that are incomplete.
#pragma once

#include "threads.h"

namespace emulator {

constexpr unsigned kVectorBytes = 16;

void allocate_shared_memory(size_t byte_count);
// Fills it with a value that is NaN in every floating-point type.
void reset_shared_memory();

// Where `address`, which is in the current block, is in block `rank`. Fails unless the range is
// aligned and allocated. `name` is for the error message.
unsigned char* resolve_address(const char* name, uint32_t address, unsigned rank,
                               uint32_t byte_count, unsigned alignment = kVectorBytes);
// The address for the low bits of one, as a matrix descriptor holds them.
uint32_t extend_address(uint32_t low_bits);

struct Copy {
  // Poisons the target until complete().
  void begin() const;
  void complete(bool is_async_proxy) const;

  unsigned char* target;
  const void* source;
  uint32_t byte_count;
};

// Fails if the range is the target of an incomplete copy.
void check_copies_complete(const char* name, const unsigned char* data, uint32_t byte_count);
// Fails if the range holds ordinary stores that no fence_async_proxy() has followed.
void check_async_visibility(const unsigned char* data, uint32_t byte_count);

}  // namespace emulator
