// One thread evaluates the basis at one x, a window of functions at a time: the non-zero B-splines,
// or the next few radial functions. The family and degree are run-time values, the same for every
// thread.
#pragma once

#include "../basis/bspline.h"
#include "../basis/radial.h"
#include "problem.cuh"

namespace kanext::cuda {

// The policy that the basis maths runs on.
template <class C>
struct Math {
  using Scalar = C;
  using Value = C;
  static KANEXT_INLINE C splat(C value) { return value; }
  static KANEXT_INLINE float exp(float value) { return expf(value); }
  static KANEXT_INLINE double exp(double value) { return ::exp(value); }
  // Exact division would be most of a B-spline's instructions.
  static KANEXT_INLINE float divide(float a, float b) { return __fdividef(a, b); }
  static KANEXT_INLINE double divide(double a, double b) { return a / b; }
};

constexpr int kWindow = kMaxDegree + 1;

template <class C>
struct Window {
  // Whether values[j] belongs to a function: B-spline windows hang over the ends of the grid.
  KANEXT_INLINE bool has(int j) const { return mask >> j & 1; }

  C values[kWindow];  // of the functions first, first + 1, ...
  int first;
  unsigned mask;
};

KANEXT_INLINE int count_windows(const Problem& problem) {
  return problem.family == Family::bspline ? 1 : (problem.size + kWindow - 1) / kWindow;
}

template <int Degree, class C>
KANEXT_INLINE void fill_splines(const Problem& problem, const C* grid, int cell, C x,
                                int derivative, C* values) {
  if constexpr (Degree < kMaxDegree) {
    if (problem.degree > Degree)
      return fill_splines<Degree + 1>(problem, grid, cell, x, derivative, values);
  }
  C around[2 * Degree];
  KANEXT_UNROLL
  for (int n = 0; n < 2 * Degree; ++n) {
    const int knot = cell + 1 - Degree + n;  // the end knots repeat
    around[n] = grid[n < Degree ? max(knot, 0) : min(knot, problem.points - 1)];
  }
  bspline_window<Math<C>, Degree>(x, around, derivative, values);
}

template <Family Kind, class C>
KANEXT_INLINE void fill_radial(const Problem& problem, const C* grid, C x, int derivative,
                               Window<C>& window) {
  const Bumps<Math<C>, Kind> function(grid, problem.size, C(problem.width), derivative);
  KANEXT_UNROLL
  for (int j = 0; j < kWindow; ++j) {
    if (window.has(j)) window.values[j] = function(x, window.first + j);
  }
}

// Window `index` of the basis of `input`, or of its derivative.
template <class C>
KANEXT_INLINE Window<C> evaluate_window(const Problem& problem, int input, C x, int derivative,
                                        int index) {
  const C* grid = problem.get_grid<C>(input);
  Window<C> window = {};
  if (problem.family == Family::bspline) {
    const int cell = find_cell(x, grid, problem.points);
    window.first = cell - problem.degree;
    const int end = min(problem.degree + 1, problem.size - window.first);
    window.mask = (1u << end) - (1u << max(0, -window.first));
    fill_splines<1>(problem, grid, cell, x, derivative, window.values);
    return window;
  }
  window.first = index * kWindow;
  window.mask = (1u << min(kWindow, problem.size - window.first)) - 1;
  if (problem.family == Family::rbf) {
    fill_radial<Family::rbf>(problem, grid, x, derivative, window);
  } else {
    fill_radial<Family::rswaf>(problem, grid, x, derivative, window);
  }
  return window;
}

template <class C>
KANEXT_INLINE C evaluate_silu(C x, int derivative) {
  return derivative < 2 ? silu<Math<C>>(x, derivative) : higher_silu<Math<C>>(x, derivative);
}

// What all terms of x[row, input] are multiplied by.
template <class C>
KANEXT_INLINE C get_factor(const Problem& problem, int64_t row, int input) {
  const Strided& factors = problem.factors;
  if (!factors.data) return 1;
  return read<C>(factors.data, problem.x.dtype,
                 row * factors.row_stride + input * factors.column_stride);
}

// Calls use(term, value) for each term of one input that can be non-zero.
template <class C, class Use>
KANEXT_INLINE void for_each_term(const Problem& problem, int input, C x, int derivative,
                                 const Use& use) {
  KANEXT_ROLLED
  for (int index = 0; index < count_windows(problem); ++index) {
    const Window<C> window = evaluate_window(problem, input, x, derivative, index);
    KANEXT_UNROLL
    for (int j = 0; j < kWindow; ++j) {
      if (window.has(j)) use(window.first + j, window.values[j]);
    }
  }
  if (problem.base) use(problem.size, evaluate_silu(x, derivative));
}

// The gradient of x, from the gradient of each of its terms.
template <class C>
KANEXT_INLINE C apply_chain_rule(const Problem& problem, int input, C x, const C* term_gradients) {
  C total = 0;
  for_each_term(problem, input, x, problem.order + 1,
                [&](int term, C derivative) { total += derivative * term_gradients[term]; });
  return total;
}

}  // namespace kanext::cuda
