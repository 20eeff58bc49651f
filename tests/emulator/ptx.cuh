// Replaces csrc/cuda/ptx.cuh. The instructions are implemented in runtime/.
#pragma once

#include "cuda/common.cuh"
#include "runtime/instructions.h"

namespace kanext::cuda::ptx {

constexpr int kFeatureLevel = emulator::kFeatureLevel;

using namespace emulator::instructions;

template <class S>
constexpr emulator::Format kFormat = std::is_same_v<S, float>    ? emulator::Format::tf32
                                     : std::is_same_v<S, __half> ? emulator::Format::f16
                                                                 : emulator::Format::bf16;

inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = __byte_perm(low, high, selector);
  for (int n = 0; n < 4; ++n) {
    if (!(selector >> 4 * n & 8)) continue;
    result = result >> 8 * n & 0x80 ? result | 0xffu << 8 * n : result & ~(0xffu << 8 * n);
  }
  return result;
}

inline uint64_t shift_left(uint64_t bits, uint32_t count) { return count < 64 ? bits << count : 0; }
inline uint64_t shift_right(uint64_t bits, uint32_t count) {
  return count < 64 ? bits >> count : 0;
}

template <class Half>
uint32_t pack_halves(float low, float high) {
  return emulator::pack_halves(kFormat<Half>, low, high);
}

inline void pin_register(float&) {}
inline void pin_register(uint32_t&) {}

template <class S>
void mma(float* sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const uint32_t b[] = {b0, b1};
  emulator::mma(kFormat<S>, emulator::kDense, sums, a, b, 0);
}

template <class S, int kSelector>
void mma_sparse(float* sums, const uint32_t (&a)[4], const uint32_t (&b)[4], uint32_t metadata) {
  static_assert(kSelector == 0 || kSelector == 1);
  emulator::mma(kFormat<S>, kSelector, sums, a, b, metadata);
}

template <class S, int kSelector, int kCount>
void wgmma(float (&sums)[kCount], const uint32_t (&a)[4], uint64_t descriptor, int accumulate,
           uint32_t metadata) {
  static_assert(kSelector >= emulator::kDense && kSelector <= 1);
  static_assert(kCount % 4 == 0 && kCount <= 128);
  emulator::wgmma(kFormat<S>, kSelector, 2 * kCount, sums, a, descriptor, accumulate, metadata);
}

template <int kPending>
void wait_wgmma() {
  emulator::wait_wgmma(kPending);
}

template <int kPending>
void wait_copies() {
  emulator::wait_copies(kPending);
}

}  // namespace kanext::cuda::ptx

// One C++ array cannot be the shared memory of two concurrent blocks: common.cuh's is that of rank
// 0. These declarations hide it and its accessor from the only kernels that run in clusters.
namespace kanext::cuda::tensor {

constexpr struct {
  operator unsigned char*() const { return emulator::get_shared_base(); }
} shared_bytes;

template <class T>
T* get_shared_memory(int byte_offset = 0) {
  return reinterpret_cast<T*>(shared_bytes + byte_offset);
}

}  // namespace kanext::cuda::tensor
