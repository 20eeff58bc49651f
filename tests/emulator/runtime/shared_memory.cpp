#include "shared_memory.h"

#include <cstring>

namespace emulator {
// More than a block can have, so that an overrun of a full block is inside the poisoned part.
constexpr size_t kWindowBytes = 256 * 1024;
}  // namespace emulator

namespace kanext::cuda {
alignas(1024) unsigned char shared_bytes[emulator::kMaxClusterSize * emulator::kWindowBytes];
}  // namespace kanext::cuda

namespace emulator {
namespace {

using kanext::cuda::shared_bytes;

// Addresses start after the system's 1 KiB and hold the rank, so that none equals its offset.
constexpr uint32_t kFirstAddress = 1024, kRankStride = 1 << 24;
constexpr unsigned char kPoison = 0xff;

size_t allocated_bytes;
bool is_copy_target[sizeof shared_bytes / kVectorBytes];

// Shared memory as of the last fence_async_proxy(), plus bulk copies. A fence publishes the whole
// block's stores, so one that only some warps omit may go unnoticed.
unsigned char async_view[sizeof shared_bytes];
// To save time, a fence is applied once the whole warp has executed it, or else at the next read.
uint32_t fenced_lanes[kMaxClusterSize][kMaxBlockThreads / kWarpSize];
bool has_deferred_fence[kMaxClusterSize];

void publish_stores() {
  const UntrackedScope untracked;
  std::memcpy(async_view + current->rank * kWindowBytes, get_shared_base(), allocated_bytes);
  has_deferred_fence[current->rank] = false;
}

uint32_t get_offset(const unsigned char* data) { return (data - shared_bytes) % kWindowBytes; }
bool* get_copy_flags(const unsigned char* data) {
  return is_copy_target + (data - shared_bytes) / kVectorBytes;
}

}  // namespace

unsigned char* get_shared_base() { return shared_bytes + current->rank * kWindowBytes; }

void allocate_shared_memory(size_t byte_count) {
  allocated_bytes = byte_count;
  for (unsigned rank = 0; rank < cluster_size; ++rank) {
    [[maybe_unused]] unsigned char* const window = shared_bytes + rank * kWindowBytes;
    ASAN(__asan_poison_memory_region(window, kWindowBytes));
    ASAN(__asan_unpoison_memory_region(window, byte_count));
  }
}

void reset_shared_memory() {
  const UntrackedScope untracked;
  for (unsigned rank = 0; rank < cluster_size; ++rank) {
    unsigned char* const window = shared_bytes + rank * kWindowBytes;
    std::memset(window, kPoison, allocated_bytes);
    std::memset(async_view + rank * kWindowBytes, kPoison, allocated_bytes);
    std::memset(get_copy_flags(window), false, allocated_bytes / kVectorBytes);
    std::memset(fenced_lanes[rank], 0, sizeof fenced_lanes[rank]);
    has_deferred_fence[rank] = false;
  }
}

uint32_t extend_address(uint32_t low_bits) { return current->rank * kRankStride + low_bits; }

uint32_t instructions::get_shared_address(const void* pointer) {
  const size_t offset = static_cast<const unsigned char*>(pointer) - get_shared_base();
  if (offset >= kWindowBytes) fail("a pointer is not in this block's shared memory");
  return extend_address(kFirstAddress + offset);
}

unsigned char* resolve_address(const char* name, uint32_t address, unsigned rank,
                               uint32_t byte_count, unsigned alignment) {
  if (rank >= cluster_size) fail("%s has rank %u in a cluster of %u", name, rank, cluster_size);
  if (has_block_exited(rank)) fail("%s is in the block of rank %u, which has exited", name, rank);
  const int64_t offset = int64_t{address} - extend_address(kFirstAddress);
  if (offset < 0 || size_t(offset) + byte_count > allocated_bytes) {
    fail("%s, %u bytes at offset %ld, is outside the %zu bytes of shared memory", name, byte_count,
         offset, allocated_bytes);
  }
  if (address & (alignment - 1)) fail("%s is misaligned, at offset %ld", name, offset);
  return shared_bytes + rank * kWindowBytes + offset;
}

void Copy::begin() const {
  if (reinterpret_cast<uintptr_t>(source) % kVectorBytes) fail("a copy's source is misaligned");
  if (byte_count == 0 || byte_count % kVectorBytes) {
    fail("a copy's size %u is not a positive multiple of 16", byte_count);
  }
  check_copies_complete("another copy", target, byte_count);
  report_read(source, byte_count);
  report_write(target, byte_count);
  const UntrackedScope untracked;
  std::memset(target, kPoison, byte_count);
  std::memset(get_copy_flags(target), true, byte_count / kVectorBytes);
}

void Copy::complete(bool is_async_proxy) const {
  unsigned char common_bits = kPoison;
  for (uint32_t n = 0; n < byte_count; ++n) common_bits &= target[n];
  if (common_bits != kPoison) {
    fail("a store overwrote the target of an incomplete copy, at offset %u", get_offset(target));
  }
  const UntrackedScope untracked;
  std::memcpy(target, source, byte_count);
  if (is_async_proxy) std::memcpy(async_view + (target - shared_bytes), source, byte_count);
  std::memset(get_copy_flags(target), false, byte_count / kVectorBytes);
}

void check_copies_complete(const char* name, const unsigned char* data, uint32_t byte_count) {
  const bool* const flags = get_copy_flags(data);
  for (uint32_t n = 0; n < byte_count / kVectorBytes; ++n) {
    if (!flags[n]) continue;
    fail("%s accesses the target of an incomplete copy, at offset %u", name,
         get_offset(data) + n * kVectorBytes);
  }
}

void check_async_visibility(const unsigned char* data, uint32_t byte_count) {
  if (has_deferred_fence[current->rank]) publish_stores();
  if (std::memcmp(data, async_view + (data - shared_bytes), byte_count)) {
    fail("wgmma reads stores that no fence_async_proxy() follows, at offset %u", get_offset(data));
  }
}

void instructions::fence_async_proxy() {
  uint32_t& lanes = fenced_lanes[current->rank][current->index / kWarpSize];
  lanes |= 1u << current->get_lane();
  has_deferred_fence[current->rank] = true;
  if (lanes != ~0u) return;
  lanes = 0;
  publish_stores();
}

}  // namespace emulator
