// Scalar instructions that C++ lacks.

#include <bit>
#include <cfloat>
#include <cmath>

#include "cuda_bf16.h"
#include "cuda_fp16.h"
#include "instructions.h"
#include "intrinsics.h"

namespace emulator {
namespace {

float flush_subnormal(float value) {
  return std::abs(value) < FLT_MIN ? std::copysign(0.0f, value) : value;
}

// The float farthest from `exact` within `ulp_count` units in the last place. Results that are
// exactly representable stay exact.
float add_error(double exact, int ulp_count) {
  const float nearest = exact;
  if (nearest == exact || !std::isnormal(nearest)) return flush_subnormal(nearest);
  const uint32_t bits = __float_as_uint(nearest);
  const uint32_t magnitude = bits & 0x7fffffff;
  const int step = std::abs(nearest) < std::abs(exact) ? ulp_count : -ulp_count;
  return flush_subnormal(__uint_as_float((bits ^ magnitude) | min(magnitude + step, 0x7f7fffffu)));
}

}  // namespace

// The errors are the maxima that the PTX ISA states.
float instructions::approximate_exp2(float value) {
  return add_error(std::exp2(double{flush_subnormal(value)}), 2);
}

float instructions::approximate_reciprocal(float value) {
  return add_error(1.0 / flush_subnormal(value), 1);
}

uint32_t instructions::round_to_tf32(float value) {
  return (value != value ? 0x7fffffff : __float_as_uint(value) + 0x1000) & ~0x1fffu;
}

uint32_t pack_halves(Format format, float low, float high) {
  const auto convert = [&](float value) -> uint32_t {
    return format == Format::f16 ? std::bit_cast<uint16_t>(__half(value))
                                 : __nv_bfloat16(value).bits;
  };
  return convert(low) | convert(high) << 16;
}

}  // namespace emulator

uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int n = 0; n < 4; ++n) result |= (bytes >> 8 * (selector >> 4 * n & 7) & 0xff) << 8 * n;
  return result;
}

float __fadd_rd(float a, float b) {
  const float sum = a + b;
  if (sum == 0) return std::signbit(a) || std::signbit(b) ? -0.0f : 0.0f;
  if (sum == INFINITY && std::isfinite(a) && std::isfinite(b)) return FLT_MAX;
  const float b_part = sum - a, error = (a - (sum - b_part)) + (b - b_part);  // exact (TwoSum)
  return error < 0 ? std::nextafter(sum, -INFINITY) : sum;
}
