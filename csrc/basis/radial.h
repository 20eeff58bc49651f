// Bumps around a centre c, as functions of u = (x - c) / width.
#pragma once

#include "../layer.h"
#include "math.h"

namespace kanext {

// exp(-u² / 2), or a derivative in u: f⁽ⁿ⁺¹⁾ = -u f⁽ⁿ⁾ - n f⁽ⁿ⁻¹⁾.
template <class M, class V = typename M::Value>
KANEXT_INLINE V rbf(V u, int derivative) {
  using T = typename M::Scalar;
  V value = M::exp(T(-0.5) * u * u);
  V previous = M::splat(0);
  u = value == 0 ? previous : u;  // an infinite u must not turn 0 into NaN
  for (int n = 0; n < derivative; ++n) {
    const V next = -u * value - T(n) * previous;
    previous = value;
    value = next;
  }
  return value;
}

// 1 - tanh²(u), or a derivative in u. It is t' for t = tanh(u), and Leibniz's rule on
// t' = 1 - t² gives each further derivative from the earlier ones.
template <class M, class V = typename M::Value>
KANEXT_INLINE V rswaf(V u, int derivative) {
  using T = typename M::Scalar;
  const V decay = M::exp(2 * (u < 0 ? u : -u));
  const V inverse = M::divide(M::splat(1), 1 + decay);
  const V value = 4 * decay * inverse * inverse;
  if (derivative == 0) return value;
  const V tanh = (u < 0 ? decay - 1 : 1 - decay) * inverse;
  if (derivative == 1) return -2 * tanh * value;

  V t[kMaxDerivative + 2] = {tanh, value}, result = value;
  KANEXT_UNROLL
  for (int n = 1; n <= kMaxDerivative; ++n) {
    if (n > derivative) continue;  // with an early exit, nvcc keeps `t` on the stack for sm_120
    int binomial = 1;
    KANEXT_UNROLL
    for (int m = 0; m <= n; ++m) {
      t[n + 1] -= T(binomial) * t[m] * t[n - m];
      binomial = binomial * (n - m) / (m + 1);
    }
    result = t[n + 1];
  }
  return result;
}

// Derivative 2 or higher of x σ(x), by Leibniz's rule; σ' is a quarter of rswaf at x / 2.
template <class M, class V = typename M::Value>
KANEXT_INLINE V higher_silu(V x, int derivative) {
  using T = typename M::Scalar;
  const V last = rswaf<M>(x / 2, derivative - 1), before = rswaf<M>(x / 2, derivative - 2);
  return (x / 2 * last + T(derivative) * before) * (1 / T(1 << derivative));
}

// A `width` of 0 stands for the mean spacing of the centres.
template <class T>
KANEXT_INLINE T get_inverse_width(const T* centres, int size, T width) {
  return width != 0 ? 1 / width : T(size - 1) / (centres[size - 1] - centres[0]);
}

// The bumps of one input.
template <class M, Family Kind>
struct Bumps {
  using T = typename M::Scalar;
  using V = typename M::Value;

  KANEXT_INLINE Bumps(const T* centres, int size, T width, int derivative)
      : centres(centres),
        derivative(derivative),
        inverse_width(get_inverse_width(centres, size, width)) {
    for (int n = 0; n < derivative; ++n) chain_factor *= inverse_width;
  }

  // Bump j at x, or its derivative in x.
  KANEXT_INLINE V operator()(V x, int j) const {
    const V u = (x - centres[j]) * inverse_width;
    return chain_factor * (Kind == Family::rbf ? rbf<M>(u, derivative) : rswaf<M>(u, derivative));
  }

  const T* centres;
  int derivative;
  T inverse_width;
  T chain_factor = 1;
};

}  // namespace kanext
