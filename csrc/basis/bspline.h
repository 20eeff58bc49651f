#pragma once

#include "math.h"

namespace kanext {

// The cell [knots[c], knots[c + 1]) that holds x, or the nearest one.
template <class T>
KANEXT_INLINE int find_cell(T x, const T* knots, int points) {
  int cell = 0;
  for (int span = points - 1; span > 1; span -= span / 2) {
    cell += x >= knots[cell + span / 2] ? span / 2 : 0;
  }
  return cell;
}

// The Degree + 1 B-splines that live on one knot cell, or their derivatives, by de Boor's triangle.
//
// `knots` holds the Degree knots on each side of x, so the cell is [knots[Degree - 1],
// knots[Degree]). Each step raises the degree by one, and the last `derivative` steps
// differentiate as they do so. Every denominator spans the cell, so repeated knots are harmless.
// Where x is not in the cell the result is 0, or NaN for NaN.
template <class M, int Degree, class V = typename M::Value>
KANEXT_INLINE void bspline_window(V x, const V* knots, int derivative, V* window) {
  using T = typename M::Scalar;
  const V zero = M::splat(0);
  window[0] = M::splat(derivative > Degree ? 0 : 1);
  KANEXT_UNROLL
  for (int degree = 1; degree <= Degree; ++degree) {
    const bool differentiate = degree > Degree - derivative;
    V carried = zero;
    KANEXT_UNROLL
    for (int j = 0; j < degree; ++j) {
      const V low = knots[Degree - degree + j];
      const V high = knots[Degree + j];
      const V share = M::divide(window[j], high - low);
      window[j] = carried + share * (differentiate ? M::splat(T(-degree)) : high - x);
      carried = share * (differentiate ? M::splat(T(degree)) : x - low);
    }
    window[degree] = carried;
  }
  const auto inside = (x >= knots[Degree - 1]) & (x < knots[Degree]);
  const V outside = x == x ? zero : x;
  KANEXT_UNROLL
  for (int j = 0; j <= Degree; ++j) window[j] = inside ? window[j] : outside;
}

// The same for cubics on evenly spaced knots, and `derivative` 0 or 1, in closed form. x is the
// fraction u of the way through its cell, whose width is 1 / scale.
template <class T>
KANEXT_INLINE void uniform_cubic_window(T u, int derivative, T scale, T* window) {
  KANEXT_UNROLL
  for (int side = 0; side < 2; ++side) {  // the window is symmetric under u -> 1 - u
    const T t = side ? 1 - u : u, square = t * t, slope = side ? -scale : scale;
    window[side ? 0 : 3] = derivative ? square * (slope / 2) : square * (t * T(1.0 / 6));
    window[side ? 2 : 1] =
        derivative ? (T(1.5) * t - 2) * t * slope : square * (T(0.5) * t - 1) + T(2.0 / 3);
  }
}

}  // namespace kanext
