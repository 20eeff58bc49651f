// The PTX instructions, as non-template functions that are compiled once and without sanitizers.
#pragma once

#include <cstdint>

namespace emulator {

enum class Format { f16, bf16, tf32 };
constexpr int kDense = -1;  // in place of a sparsity selector

[[gnu::const]] unsigned char* get_shared_base();
uint32_t pack_halves(Format, float low, float high);
void mma(Format, int selector, float* sums, const uint32_t* a, const uint32_t* b,
         uint32_t metadata);
void wgmma(Format, int selector, int column_count, float* sums, const uint32_t* a,
           uint64_t descriptor, bool accumulate, uint32_t metadata);
void wait_wgmma(unsigned pending_count);
void wait_copies(unsigned pending_count);

// With the signatures of csrc/cuda/ptx.cuh.
namespace instructions {

float approximate_exp2(float value);
float approximate_reciprocal(float value);
uint32_t round_to_tf32(float value);
uint32_t get_shared_address(const void* pointer);
void load_matrices(uint32_t (&words)[4], uint32_t address);
void fence_wgmma();
void commit_wgmma();
void fence_async_proxy();
void copy_async(uint32_t target, const void* source);
void commit_copies();
void sync_named_barrier(int index, int thread_count);
void arrive_named_barrier(int index, int thread_count);
void init_mbarrier(uint32_t barrier, int arrival_count);
inline void fence_mbarrier_init() {}
void arrive_mbarrier(uint32_t barrier, uint32_t rank);
void arrive_and_expect(uint32_t barrier, uint32_t byte_count);
void wait_mbarrier(uint32_t barrier, uint32_t parity);
void copy_bulk(uint32_t target, const void* source, uint32_t byte_count, uint32_t barrier);
void multicast_bulk(uint32_t target, const void* source, uint32_t byte_count, uint32_t barrier,
                    uint16_t block_mask);
void sync_cluster();

}  // namespace instructions
}  // namespace emulator
