// CUDA's built-in types, variables and device functions.
#pragma once

#include <math.h>

#include <cstdint>
#include <type_traits>

struct uint3 {
  unsigned x, y, z;
};

struct dim3 {
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};

struct alignas(8) uint2 {
  unsigned x, y;
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

struct alignas(8) float2 {
  float x, y;
};

struct alignas(16) float4 {
  float x, y, z, w;
};

namespace emulator {

// Prints the message with the current thread's coordinates, and aborts.
[[noreturn, gnu::format(printf, 1, 2)]] void fail(const char* format, ...);

// Constant for the duration of a thread's call of the kernel.
[[gnu::const]] unsigned get_thread_index();
[[gnu::const]] uint3 get_block_index();

uint64_t shuffle(unsigned member_mask, uint64_t bits, int source_lane);

}  // namespace emulator

#define threadIdx (uint3{emulator::get_thread_index(), 0, 0})
#define blockIdx (emulator::get_block_index())
extern dim3 blockDim, gridDim;

void __syncthreads(int line = __builtin_LINE());
void __syncwarp(unsigned member_mask = ~0u);
int __all_sync(unsigned member_mask, int predicate);
inline int __any_sync(unsigned member_mask, int predicate) {
  return !__all_sync(member_mask, !predicate);
}

template <class T>
T __shfl_sync(unsigned member_mask, T value, int source_lane) {
  using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  const Bits bits =
      emulator::shuffle(member_mask, __builtin_bit_cast(Bits, value), source_lane & 31);
  return __builtin_bit_cast(T, bits);
}

template <class T>
T __shfl_xor_sync(unsigned member_mask, T value, int lane_mask) {
  return __shfl_sync(member_mask, value, threadIdx.x ^ lane_mask);
}

// Lanes without a source keep their own value.
template <class T>
T __shfl_down_sync(unsigned member_mask, T value, unsigned delta) {
  return __shfl_sync(member_mask, value, threadIdx.x + (threadIdx.x % 32 + delta < 32 ? delta : 0));
}

[[noreturn]] inline void __trap() { emulator::fail("the kernel executed a trap"); }

template <class T>
T __ldg(const T* pointer) {
  return *pointer;
}

uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector);
float __fadd_rd(float a, float b);
// Off by the two units in the last place that the real one may be.
inline float __fdividef(float a, float b) { return a / b * (1 + 0x1p-23f); }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }

inline uint32_t __funnelshift_l(uint32_t low, uint32_t high, uint32_t count) {
  return (uint64_t{high} << 32 | low) << (count & 31) >> 32;
}

// As in CUDA, operands of mixed signedness compare as unsigned, and NaN is ignored.
template <class A, class B, class T = decltype(A() + B())>
T min(A a, B b) {
  return T(b) < T(a) || a != a ? b : a;
}

template <class A, class B, class T = decltype(A() + B())>
T max(A a, B b) {
  return T(b) > T(a) || a != a ? b : a;
}
