// The basis of one input, a chunk of 8 consecutive functions at a time.
//
// Functions past the end of the basis need no mask: their packed weights are zero, and their
// gradients are never read.
#pragma once

#include "../../basis/bspline.h"
#include "../../basis/radial.h"
#include "core.cuh"

namespace kanext::cuda::tensor {

constexpr int kChunkSize = 8;
constexpr int kChunkTerms = kChunkSize + 1;  // SiLU is the last, and belongs to chunk 0
constexpr int kChunkKnots = kChunkSize + 4;

inline int count_chunks(const Problem& problem) { return ceil_div(problem.size, kChunkSize); }

// The policy that the basis maths runs on.
struct FastMath {
  using Scalar = float;
  using Value = float;
  static KANEXT_INLINE float splat(float value) { return value; }
  static KANEXT_INLINE float exp(float value) { return ptx::approximate_exp2(value * 1.44269504f); }
  static KANEXT_INLINE float divide(float a, float b) { return a * ptx::approximate_reciprocal(b); }
};

// The part of an input's grid that one chunk needs. At 80 bytes apart, the segments that a quad
// reads start in different banks.
struct alignas(16) Segment {
  // Knots may be this many cells from even spacing and count as uniform; see docs/soundness.md.
  static constexpr float kUniformTolerance = 0x1p-19f;

  static KANEXT_INLINE Segment make(const Problem& problem, int input, int chunk) {
    const float* const grid = problem.get_grid<float>(min(input, problem.inputs - 1));
    const int first = kChunkSize * chunk, last = problem.points - 1;
    const bool is_spline = problem.family == Family::bspline;
    Segment segment = {};
    KANEXT_UNROLL
    for (int n = 0; n < kChunkKnots + 4; ++n) {
      segment.points[n] = grid[min(max(first + n - 2 * is_spline, 0), last)];
    }
    if (!is_spline) {
      segment.scale = get_inverse_width(grid, problem.size, float(problem.width));
      return segment;
    }
    const int cell_count = min(kChunkKnots - 1, last - first);
    segment.origin = segment.points[2];
    const float scale = cell_count / (segment.points[kChunkKnots + 1] - segment.origin);
    bool is_uniform = problem.degree == 3;
    KANEXT_UNROLL
    for (int n = 1; n < kChunkKnots; ++n) {
      const float error = fmaf(segment.points[n + 2] - segment.origin, scale, -min(n, cell_count));
      is_uniform &= fabsf(error) <= kUniformTolerance;
    }
    segment.scale = is_uniform ? scale : 0;
    return segment;
  }

  float points[kChunkKnots + 4];  // the centres, or the knots with two more on each side
  float origin;                   // the chunk's first knot
  float scale;  // the inverse width, or the inverse spacing of a uniform cubic and otherwise 0
};

// The non-zero B-splines, from function `first` of the chunk on; `first` is in [-4, 9].
struct Window {
  // Of functions r and r + 4 at most one is non-zero: r + 4 if r < first. values[r] is that one.
  KANEXT_INLINE void order_by_residue(float (&result)[4]) const {
    float masked[4], rotated[4];
    KANEXT_UNROLL
    for (int n = 0; n < 4; ++n) masked[n] = unsigned(first + n) < kChunkSize ? values[n] : 0;
    KANEXT_UNROLL
    for (int n = 0; n < 4; ++n) rotated[n] = first & 1 ? masked[(n + 3) % 4] : masked[n];
    KANEXT_UNROLL
    for (int n = 0; n < 4; ++n) result[n] = first & 2 ? rotated[(n + 2) % 4] : rotated[n];
  }

  // The byte selectors that do the same to four packed halves, for `first` = lane modulo 32.
  static KANEXT_INLINE uint32_t make_residue_selectors() {
    const int first = (threadIdx.x + 4) % kWarp - 4;
    uint32_t selectors = 0;
    KANEXT_UNROLL
    for (int residue = 0; residue < 4; ++residue) {
      const int n = (residue - first) & 3;
      // 0x99 repeats the sign of values[0], which gives 0.
      selectors |= (unsigned(first + n) < kChunkSize ? 0x10u + 0x22 * n : 0x99u) << 8 * residue;
    }
    return selectors;
  }

  template <class Half>
  KANEXT_INLINE void order_by_residue(uint32_t lane_selectors, uint32_t& low,
                                      uint32_t& high) const {
    const uint32_t selectors = __shfl_sync(~0u, lane_selectors, first);
    const uint32_t words[] = {ptx::pack_halves<Half>(fabsf(values[0]), values[1]),
                              ptx::pack_halves<Half>(values[2], values[3])};
    low = ptx::permute_bytes(words[0], words[1], selectors);
    high = ptx::permute_bytes(words[0], words[1], selectors >> 16);
  }

  KANEXT_INLINE void expand(float (&result)[kChunkSize]) const {
    float by_residue[4];
    order_by_residue(by_residue);
    KANEXT_UNROLL
    for (int n = 0; n < kChunkSize; ++n) {
      result[n] = (n % 4 < first) == (n >= 4) ? by_residue[n % 4] : 0;
    }
  }

  // All 8 functions, two to a word.
  template <class Half>
  KANEXT_INLINE void expand(uint32_t (&words)[4]) const {
    const uint64_t bits = ptx::pack_halves<Half>(values[0], values[1]) |
                          uint64_t{ptx::pack_halves<Half>(values[2], values[3])} << 32;
    KANEXT_UNROLL
    for (int n = 0; n < 2; ++n) {
      const int count = 16 * first - 64 * n;
      const uint64_t shifted = ptx::shift_left(bits, count) | ptx::shift_right(bits, -count);
      words[2 * n] = shifted;
      words[2 * n + 1] = shifted >> 32;
    }
  }

  // Σ_n function n × get_term(n)
  template <class GetTerm>
  KANEXT_INLINE float contract(const GetTerm& get_term) const {
    float by_residue[4], total = 0;
    order_by_residue(by_residue);
    KANEXT_UNROLL
    for (int n = 0; n < 4; ++n)
      total += by_residue[n] * (n < first ? get_term(n + 4) : get_term(n));
    return total;
  }

  float values[4];
  int first;
};

// The 8 radial functions, behind the interface of a Window.
struct DenseWindow {
  KANEXT_INLINE void expand(float (&result)[kChunkSize]) const {
    KANEXT_UNROLL
    for (int n = 0; n < kChunkSize; ++n) result[n] = values[n];
  }

  template <class Half>
  KANEXT_INLINE void expand(uint32_t (&words)[4]) const {
    KANEXT_UNROLL
    for (int n = 0; n < 4; ++n) words[n] = ptx::pack_halves<Half>(values[2 * n], values[2 * n + 1]);
  }

  template <class GetTerm>
  KANEXT_INLINE float contract(const GetTerm& get_term) const {
    float total = 0;
    KANEXT_UNROLL
    for (int n = 0; n < kChunkSize; ++n) total += values[n] * get_term(n);
    return total;
  }

  float values[kChunkSize];
};

template <int kDerivative>
KANEXT_INLINE Window evaluate_uniform_cubic(const Segment& segment, float x) {
  constexpr float kFloorBias = 0x1.8p23f;  // adding it, rounding down, leaves the floor
  const float position = fminf(fmaxf((x - segment.origin) * segment.scale, -1), kChunkKnots - 1);
  const float biased = __fadd_rd(position, kFloorBias);
  Window window;
  window.first = int(__float_as_uint(biased) - __float_as_uint(kFloorBias)) - 3;
  uniform_cubic_window(position - (biased - kFloorBias), kDerivative, segment.scale, window.values);
  return window;
}

template <int kDegree, int kDerivative>
KANEXT_INLINE Window evaluate_spline(const Segment& segment, float x) {
  const int cell = find_cell(x, segment.points + 2, kChunkKnots);
  float knots[2 * kDegree];
  KANEXT_UNROLL
  for (int n = 0; n < 2 * kDegree; ++n) knots[n] = segment.points[cell + 3 - kDegree + n];
  Window window = {{}, cell - kDegree};
  bspline_window<FastMath, kDegree>(x, knots, kDerivative, window.values);
  return window;
}

template <Family kFamily, int kDerivative>
KANEXT_INLINE DenseWindow evaluate_radial(const Segment& segment, float x) {
  DenseWindow window;
  KANEXT_UNROLL
  for (int n = 0; n < kChunkSize; ++n) {
    const float u = (x - segment.points[n]) * segment.scale;
    window.values[n] =
        kFamily == Family::rbf ? rbf<FastMath>(u, kDerivative) : rswaf<FastMath>(u, kDerivative);
    if (kDerivative) window.values[n] *= segment.scale;
  }
  return window;
}

// Calls use(row, slot, window) for each x[row][slot], whose segment is segments[4 * slot]. The
// whole warp calls this together, and takes one branch, in which the evaluations interleave.
template <bool kIsSpline, int kDerivative, int kRowCount, int kSlotCount, class Use>
KANEXT_INLINE void evaluate_chunk(const Problem& problem, const Segment* segments,
                                  const float (&x)[kRowCount][kSlotCount], const Use& use) {
  auto evaluate_all = [&](auto evaluate) {
    KANEXT_UNROLL
    for (int n = 0; n < kRowCount * kSlotCount; ++n) {
      const int row = n % kRowCount, slot = n / kRowCount;
      use(row, slot, evaluate(segments[4 * slot], x[row][slot]));
    }
  };
#define KANEXT_EVALUATE_ALL(...) \
  evaluate_all([](const Segment& segment, float value) { return __VA_ARGS__(segment, value); })
  if constexpr (kIsSpline) {
    bool is_uniform = true;
    KANEXT_UNROLL
    for (int slot = 0; slot < kSlotCount; ++slot) is_uniform &= segments[4 * slot].scale != 0;
    if (__all_sync(~0u, is_uniform)) {
      KANEXT_EVALUATE_ALL(evaluate_uniform_cubic<kDerivative>);
    } else if (problem.degree == 3) {
      KANEXT_EVALUATE_ALL(evaluate_spline<3, kDerivative>);
    } else if (problem.degree == 2) {
      KANEXT_EVALUATE_ALL(evaluate_spline<2, kDerivative>);
    } else {
      KANEXT_EVALUATE_ALL(evaluate_spline<1, kDerivative>);
    }
  } else if (problem.family == Family::rbf) {
    KANEXT_EVALUATE_ALL(evaluate_radial<Family::rbf, kDerivative>);
  } else {
    KANEXT_EVALUATE_ALL(evaluate_radial<Family::rswaf, kDerivative>);
  }
#undef KANEXT_EVALUATE_ALL
}

// Calls use(row, slot, value) with the last term of each x's chunk. Where that is not SiLU its
// weight is zero, so it must be finite for an infinite x. It still carries NaN, which a window may
// drop.
template <int kDerivative, int kRowCount, int kSlotCount, class Use>
KANEXT_INLINE void evaluate_activations(bool is_silu, const float (&x)[kRowCount][kSlotCount],
                                        const Use& use) {
  auto evaluate_all = [&](auto evaluate) {
    KANEXT_UNROLL
    for (int n = 0; n < kRowCount * kSlotCount; ++n) {
      use(n / kSlotCount, n % kSlotCount, evaluate(x[n / kSlotCount][n % kSlotCount]));
    }
  };
  if (!is_silu) return evaluate_all([](float value) { return value == value ? 0 : value; });
  // Half the instructions of silu(): an exponential that overflows is harmless here.
  evaluate_all([](float value) {
    const float sigmoid = FastMath::divide(1, 1 + FastMath::exp(-value)), product = value * sigmoid;
    return kDerivative ? fmaf(product, 1 - sigmoid, sigmoid) : product;
  });
}

// Term `term` of an edge's chunk, with the scaler applied; 0 for padding.
template <class P>
KANEXT_INLINE float load_weight(const Problem& problem, bool is_edge, int64_t edge, int chunk,
                                int term) {
  const int function = kChunkSize * chunk + term;
  const bool is_base = term == kChunkSize;
  // Predicated loads without branches, so that a thread's loads are all in flight together.
  const bool exists = is_edge && (is_base ? problem.base && chunk == 0 : function < problem.size);
  const P* const source = static_cast<const P*>(is_base ? problem.base : problem.weight);
  const int64_t index = is_base ? edge : edge * problem.size + function;
  const P value = exists ? source[index] : P(0.0f);
  const P scaler =
      is_edge && !is_base && problem.scaler ? static_cast<const P*>(problem.scaler)[edge] : P(1.0f);
  return float(value) * float(scaler);
}

// A thread's part of x, loaded ahead of its use and converted only then. x is float32 or
// M::Storage.
template <class M, int kRowCount, int kSlotCount>
struct Inputs {
  static KANEXT_INLINE bool is_float(const Problem& problem) {
    return !M::kIsHalf || problem.x.dtype == Dtype::float32;
  }

  // Each element alone; get_offset(row, slot) gives its offset, and is_valid(row, slot) whether
  // it exists. The others are 0.
  template <class GetOffset, class IsValid>
  KANEXT_INLINE void load_elements(const Problem& problem, const GetOffset& get_offset,
                                   const IsValid& is_valid) {
    auto load_all = [&](auto* x) {
      KANEXT_UNROLL
      for (int n = 0; n < kRowCount * kSlotCount; ++n) {
        const int row = n % kRowCount, slot = n / kRowCount;
        const int64_t offset = get_offset(row, slot);
        words[row][slot] = is_valid(row, slot) ? x[offset] : 0;
      }
    };
    if (is_float(problem)) {
      load_all(static_cast<const uint32_t*>(problem.x.data));
    } else {
      load_all(static_cast<const uint16_t*>(problem.x.data));
    }
  }

  // Inputs `input` to `input` + kSlotCount of the rows that start at `row_offsets`.
  KANEXT_INLINE void load(const Problem& problem, const int64_t (&row_offsets)[kRowCount],
                          int input, bool is_vectorized) {
    if (!is_vectorized) {
      int64_t offsets[kSlotCount];
      KANEXT_UNROLL
      for (int slot = 0; slot < kSlotCount; ++slot) {
        offsets[slot] = problem.x.columns.get_offset(input + slot);
      }
      return load_elements(
          problem, [&](int row, int slot) { return row_offsets[row] + offsets[slot]; },
          [&](int, int slot) { return input + slot < problem.inputs; });
    }
    const int64_t offset = problem.x.columns.get_offset(input);
    auto load_all = [&](auto type) {
      using Row = Vector<decltype(type), kSlotCount>;
      KANEXT_UNROLL
      for (int row = 0; row < kRowCount; ++row) {
        const Row vector =
            input < problem.inputs ? Row::load(problem.x.data, row_offsets[row] + offset) : Row{};
        KANEXT_UNROLL
        for (int n = 0; n < Row::kWordCount; ++n) words[row][n] = vector.words[n];
      }
    };
    if (is_float(problem)) {
      load_all(float{});
    } else {
      load_all(typename M::Storage{});
    }
  }

  KANEXT_INLINE void convert(const Problem& problem, bool is_vectorized,
                             float (&x)[kRowCount][kSlotCount]) const {
    auto convert_all = [&](auto convert) {
      KANEXT_UNROLL
      for (int n = 0; n < kRowCount * kSlotCount; ++n) {
        x[n / kSlotCount][n % kSlotCount] = convert(words[n / kSlotCount], n % kSlotCount);
      }
    };
    using S = typename M::Storage;
    if (is_float(problem)) {
      convert_all([](auto& row, int slot) { return __uint_as_float(row[slot]); });
    } else if (is_vectorized) {
      convert_all([](auto& row, int slot) { return unpack_half<S>(row[slot / 2], slot % 2); });
    } else {
      convert_all([](auto& row, int slot) { return unpack_half<S>(row[slot], false); });
    }
  }

  uint32_t words[kRowCount][kSlotCount] = {};
};

}  // namespace kanext::cuda::tensor
