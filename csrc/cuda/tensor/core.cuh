// Tensor-core products with operand A in registers and operand B in shared memory.
//
// A "plane" of B is kColumns rows of 16 bytes. A dense step reads 2 consecutive planes, and a
// sparse step 4. With row = lane / 4 and quad_lane = lane % 4, a dense fragment holds
//   a[0]: row, plane 0    a[1]: row + 8, plane 0    a[2]: row, plane 1    a[3]: row + 8, plane 1
// and each register multiplies 32-bit word quad_lane of its plane. Accumulator
// sums[4 * block + 2 * half + n] is row + 8 * half, column 8 * block + 2 * quad_lane + n.
// mma.sync and wgmma share both layouts.
#pragma once

#include <ptx.cuh>  // through the include path, so that the emulator's can replace it

#include "../problem.cuh"

namespace kanext::cuda::tensor {

constexpr int kTileRows = 128;  // 16 for each warp

// fp32 is a TF32 product plus one bfloat16 product that holds both correction terms.
enum class Precision { fp32, tf32, f16, bf16 };

template <Precision kPrecision_, bool kIsHopper_, bool kIsSpline_>
struct Mode {
  static constexpr bool kIsHopper = kIsHopper_, kIsSpline = kIsSpline_;
  static constexpr bool kIsCompiled = ptx::kFeatureLevel >= (kIsHopper ? 90 : 80);
  static constexpr bool kIsHalf = kPrecision_ == Precision::f16 || kPrecision_ == Precision::bf16;
  static constexpr bool kIsCorrected = kPrecision_ == Precision::fp32;
  static constexpr int kPerWord = kIsHalf ? 2 : 1, kProductCount = kIsCorrected ? 2 : 1;
  using Storage =
      std::conditional_t<!kIsHalf, float,
                         std::conditional_t<kPrecision_ == Precision::f16, __half, __nv_bfloat16>>;
  template <int kProduct>
  using Factor = std::conditional_t<kProduct == 0, Storage, __nv_bfloat16>;

  // One word of an operand for each product, from `kPerWord` values.
  //
  // a b = tf32(a) tf32(b) + (a_low b + a b_low) to within 2^-17, so operand A packs (low, value)
  // and operand B (value, low). Nothing needs scaling, since all three types have 8 exponent bits.
  template <bool kIsOperandA>
  static KANEXT_INLINE void encode(const float* values, uint32_t& main, uint32_t& correction) {
    if constexpr (kIsHalf) {
      main = ptx::pack_halves<Storage>(values[0], values[1]);
    } else if constexpr (!kIsCorrected) {
      main = ptx::round_to_tf32(values[0]);
    } else {
      const float value = values[0];
      main = (__float_as_uint(value) + 0x1000u) & 0xffffe000u;  // NaN survives in `correction`
      const float low = value - __uint_as_float(main);
      correction =
          ptx::pack_halves<__nv_bfloat16>(kIsOperandA ? low : value, kIsOperandA ? value : low);
    }
  }
};

// Calls body with the problem's Mode.
template <bool kIsHopper, class Body>
void dispatch_mode(const Problem& problem, const Body& body) {
  auto dispatch_precision = [&](auto is_spline) {
    constexpr bool kIsSpline = decltype(is_spline)::value;
    if (problem.y.dtype == Dtype::bfloat16) {
      body(Mode<Precision::bf16, kIsHopper, kIsSpline>{});
    } else if (problem.y.dtype == Dtype::float16) {
      body(Mode<Precision::f16, kIsHopper, kIsSpline>{});
    } else if (problem.allows_tf32) {
      body(Mode<Precision::tf32, kIsHopper, kIsSpline>{});
    } else {
      body(Mode<Precision::fp32, kIsHopper, kIsSpline>{});
    }
  };
  if (problem.family == Family::bspline) {
    dispatch_precision(std::true_type{});
  } else {
    dispatch_precision(std::false_type{});
  }
}

template <bool kIsHopper, int kColumns>
struct TensorCore {
  static constexpr int kPlaneBytes = kColumns * kVectorBytes;
  using Sums = float[kColumns / 2];
  using Fragment = uint32_t[4];

  // Required after writes to A or to the sums, and between steps of different shapes.
  static KANEXT_INLINE void fence() {
    if constexpr (kIsHopper) ptx::fence_wgmma();
  }

  static KANEXT_INLINE void commit() {
    if constexpr (kIsHopper) ptx::commit_wgmma();
  }

  static KANEXT_INLINE void wait() {
    if constexpr (kIsHopper) ptx::wait_wgmma<0>();
  }

  // Stops the compiler from moving accesses to these registers across fence() or wait().
  template <class T, int kCount>
  static KANEXT_INLINE void pin_registers(T (&values)[kCount]) {
    KANEXT_UNROLL
    for (int n = 0; n < kCount * kIsHopper; ++n) {
      if constexpr (std::is_array_v<T>) {
        pin_registers(values[n]);
      } else {
        ptx::pin_register(values[n]);
      }
    }
  }

  // One step: sums = a b + (accumulate ? sums : 0), for the b whose planes start at `address`.
  //
  // With kSelector 0 or 1, a is sparse. Register a[2 * half + row] then covers words 2 * quad_lane
  // and 2 * quad_lane + 1 of planes 2 * half and 2 * half + 1, taken as 8 words. Its `metadata`
  // comes from quad lane 2 * kSelector + half, whose nibble 4 * row + n is for quad lane n.
  template <class S, int kSelector = -1>
  static KANEXT_INLINE void multiply(Sums& sums, const Fragment& a, uint32_t address,
                                     bool accumulate, uint32_t metadata = 0) {
    if constexpr (kIsHopper) {
      // K-major without swizzling: planes are kPlaneBytes apart, and 8-row core matrices 128 bytes.
      const uint64_t descriptor =
          (address & 0x3ffff) >> 4 | uint64_t{kPlaneBytes >> 4} << 16 | uint64_t{128 >> 4} << 32;
      ptx::wgmma<S, kSelector>(sums, a, descriptor, accumulate, metadata);
    } else {
      KANEXT_UNROLL
      for (int n = 0; n < kColumns / 2; ++n) sums[n] = accumulate ? sums[n] : 0;
      const int matrix = threadIdx.x % kWarp / 8;
      address += threadIdx.x % 8 * kVectorBytes;
      address += kSelector < 0 ? matrix % 2 * kPlaneBytes + matrix / 2 * 128 : matrix * kPlaneBytes;
      Fragment b;
      KANEXT_UNROLL
      for (int block = 0; block < kColumns / 8; ++block) {
        if (kSelector >= 0 || block % 2 == 0) ptx::load_matrices(b, address + block * 128);
        if constexpr (kSelector >= 0) {
          ptx::mma_sparse<S, kSelector>(sums + 4 * block, a, b, metadata);
        } else {
          ptx::mma<S>(sums + 4 * block, a, b[block % 2 * 2], b[block % 2 * 2 + 1]);
        }
      }
    }
  }

  // Dense steps over consecutive planes.
  template <class S, int kStepCount>
  static KANEXT_INLINE void multiply_all(Sums& sums, const Fragment (&a)[kStepCount],
                                         uint32_t address, bool accumulate) {
    fence();
    KANEXT_UNROLL
    for (int step = 0; step < kStepCount; ++step) {
      multiply<S>(sums, a[step], address + 2 * step * kPlaneBytes, accumulate || step > 0);
    }
  }
};

// kCount consecutive elements of type S, moved as one vector.
template <class S, int kCount>
struct alignas(minimum(sizeof(S) * kCount, kVectorBytes)) Vector {
  static constexpr int kWordCount = sizeof(S) * kCount / 4;

  static KANEXT_INLINE Vector load(const void* tensor, int64_t offset) {
    return *reinterpret_cast<const Vector*>(static_cast<const S*>(tensor) + offset);
  }

  static KANEXT_INLINE void store(void* tensor, int64_t offset, const float (&values)[kCount]) {
    Vector vector;
    KANEXT_UNROLL
    for (int n = 0; n < kWordCount; ++n) {
      if constexpr (sizeof(S) == 2) {
        vector.words[n] = ptx::pack_halves<S>(values[2 * n], values[2 * n + 1]);
      } else {
        vector.words[n] = __float_as_uint(values[n]);
      }
    }
    *reinterpret_cast<Vector*>(static_cast<S*>(tensor) + offset) = vector;
  }

  uint32_t words[kWordCount];
};

// The low or high 16 bits of `word` as a number.
template <class Half>
KANEXT_INLINE float unpack_half(uint32_t word, bool is_high) {
  if constexpr (std::is_same_v<Half, __half>) {
    return __ushort_as_half(is_high ? word >> 16 : word);
  } else {
    return __uint_as_float(is_high ? word & 0xffff0000u : word << 16);
  }
}

}  // namespace kanext::cuda::tensor
