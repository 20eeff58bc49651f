// The basis values of a block of rows and a few inputs, computed a vector of rows at a time.
#pragma once

#include "../basis/bspline.h"
#include "../basis/radial.h"
#include "rows.h"

namespace kanext::cpu::KANEXT_ISA {

// The products that make up one edge. Every row uses the `shared` terms: SiLU and radial bumps.
// B-splines add a `window` of terms whose place depends on the row's knot cell.
struct Terms {
  constexpr Terms(bool has_base, int bumps, int window)
      : base(has_base), shared(base + bumps), window(window), count(shared + window) {}

  Terms(const Basis& basis, bool has_base)
      : Terms(basis.family == Family::bspline ? Terms(has_base, 0, basis.degree + 1)
                                              : Terms(has_base, basis.size, 0)) {}

  int base, shared, window, count;
};

template <class T>
class Values {
  using S = Simd<T>;
  using V = Vector<T>;
  using Cells = typename S::Integers;
  static constexpr int L = kLanes<T>;

 public:
  using Cell = typename S::Integer;

  Values(const Basis& basis, const Source<T>& source, Terms terms, int64_t max_inputs)
      : basis_(basis),
        source_(source),
        terms_(terms),
        columns_(scratch<T>(Use::columns, max_inputs * kValuePitch)),
        knots_(scratch<T>(Use::knots, basis.points + 2 * kMaxDegree + L)),
        values_(scratch<T>(Use::values, max_inputs * terms.count * kValuePitch)),
        cells_(scratch<Cell>(Use::cells, max_inputs * kValuePitch)) {}

  // [term * kValuePitch + row], counting inputs and rows from the start of their ranges.
  T* of(int64_t input) const { return values_ + input * terms_.count * kValuePitch; }
  // [row]. Outside the grid it is some valid cell, and the window's values are zero.
  Cell* cells(int64_t input) const { return cells_ + input * kValuePitch; }

  // Rows up to the next whole vector are filled too.
  void evaluate(Range rows, Range inputs, int derivative) {
    derivative += basis_.order;
    source_.read_x(rows, inputs, columns_);
    for (int64_t input = 0; input < inputs.size; ++input) {
      const T* grid =
          static_cast<const T*>(basis_.grid) + (inputs.begin + input) * basis_.grid_stride;
      const T* x = columns_ + input * kValuePitch;
      T* values = of(input);
      if (terms_.base) {
        for (int row = 0; row < rows.size; row += L) {
          const V at = S::load(x + row);
          S::store(values + row,
                   derivative < 2 ? silu<S>(at, derivative) : higher_silu(at, derivative));
        }
        values += kValuePitch;
      }
      if (basis_.family == Family::rbf) {
        bumps<Family::rbf>(grid, x, rows.size, derivative, values);
      } else if (basis_.family == Family::rswaf) {
        bumps<Family::rswaf>(grid, x, rows.size, derivative, values);
      } else {
        with_constant<kMaxDegree>(basis_.degree, [&](auto degree) {
          splines<degree.value>(grid, x, rows.size, derivative, values, cells(input));
        });
      }
    }
    if (basis_.factors.data) multiply(rows, inputs);
  }

  // Writes a plane for the base term and for each function, with zeros around the windows.
  void spread(int64_t input, int rows, T* planes, int64_t pitch) const {
    const T* values = of(input);
    for (int term = 0; term < terms_.shared; ++term, values += kValuePitch, planes += pitch) {
      for (int row = 0; row < rows; row += L) S::store(planes + row, S::load(values + row));
    }
    if (terms_.window == 0) return;
    const int size = basis_.size;
    const Cell* const found = cells(input);
    with_constant<kMaxDegree>(basis_.degree, [=](auto degree) {
      constexpr int Degree = degree.value;
      for (int row = 0; row < rows; row += L) {
        Cells cell;
        std::memcpy(&cell, found + row, sizeof cell);
        V window[Degree + 1];
        KANEXT_UNROLL
        for (int n = 0; n <= Degree; ++n) window[n] = S::load(values + n * kValuePitch + row);
        for (int j = 0; j < size; ++j, cell -= 1) {
          V value{};
          KANEXT_UNROLL
          for (int n = 0; n <= Degree; ++n) value = cell == Degree - n ? window[n] : value;
          S::store(planes + j * pitch + row, value);
        }
      }
    });
  }

 private:
  void multiply(Range rows, Range inputs) {
    Matrices<T>(basis_.factors).read_x(rows, inputs, columns_);
    for (int64_t input = 0; input < inputs.size; ++input) {
      for (int row = 0; row < rows.size; row += L) {
        const V factor = S::load(columns_ + input * kValuePitch + row);
        T* value = of(input) + row;
        for (int term = 0; term < terms_.count; ++term, value += kValuePitch) {
          S::store(value, S::load(value) * factor);
        }
      }
    }
  }

  static __attribute__((noinline)) V higher_silu(V x, int derivative) {
    return kanext::higher_silu<S>(x, derivative);
  }

  template <Family Kind>
  void bumps(const T* centres, const T* x, int rows, int derivative, T* values) const {
    const int size = basis_.size;
    const Bumps<S, Kind> bump(centres, size, T(basis_.width), derivative);
    for (int row = 0; row < rows; row += L) {
      const V at = S::load(x + row);
      for (int j = 0; j < size; ++j) S::store(values + j * kValuePitch + row, bump(at, j));
    }
  }

  // Uniform knots get no path of their own: rounded to floats they are not quite uniform.
  template <int Degree>
  void splines(const T* grid, const T* x, int rows, int derivative, T* values, Cell* cells) const {
    const int points = basis_.points;
    auto run = [&](const auto& knots_around) {
      for (int row = 0; row < rows; row += L) {
        const V at = S::load(x + row);
        const Cells found = find_cells(at, grid, points);
        std::memcpy(cells + row, &found, sizeof found);
        V around[round_up(2 * Degree, L)], window[Degree + 1];
        knots_around(found, cells + row, around);
        bspline_window<S, Degree>(at, around, derivative, window);
        KANEXT_UNROLL
        for (int j = 0; j <= Degree; ++j) S::store(values + j * kValuePitch + row, window[j]);
      }
    };
#ifdef __AVX512F__
    if (points <= 2 * L) {  // the whole grid fits two registers
      const V low = S::load(grid, min(points, L));
      const V high = points > L ? S::load(grid + L, points - L) : low;
      return run([&](Cells found, const Cell*, V* around) {
        KANEXT_UNROLL
        for (int n = 0; n < 2 * Degree; ++n) {
          const Cells index = found + (n + 1 - Degree), last = Cells{} + (points - 1);
          around[n] = S::look_up(
              low, high, n < Degree ? (index > 0 ? index : 0) : (index < last ? index : last));
        }
      });
    }
#endif
    // With the end knots repeated, the 2 Degree knots around cell c start at knots[c].
    T* const knots = knots_;
    for (int n = 0; n < Degree - 1; ++n) knots[n] = grid[0];
    std::memcpy(knots + Degree - 1, grid, points * sizeof(T));
    for (int n = 0; n < Degree - 1; ++n) knots[Degree - 1 + points + n] = grid[points - 1];
    run([&](Cells, const Cell* found, V* around) {
      KANEXT_UNROLL
      for (int first = 0; first < 2 * Degree; first += L) {
        KANEXT_UNROLL
        for (int n = 0; n < L; ++n) around[first + n] = S::load(knots + found[n] + first);
        S::transpose(around + first);
      }
    });
  }

  // The number of inner knots at or below x.
  static KANEXT_INLINE Cells find_cells(V x, const T* grid, int points) {
    constexpr int kCountedKnots = 12 * L;  // beyond this, bisecting lane by lane is faster
    Cells cells{};
    if (points <= kCountedKnots) {
      for (int n = 1; n < points - 1; ++n) cells -= x >= grid[n];
      return cells;
    }
    for (int lane = 0; lane < L; ++lane) cells[lane] = find_cell(x[lane], grid, points);
    return cells;
  }

  const Basis& basis_;
  const Source<T>& source_;
  const Terms terms_;
  T* const columns_;
  T* const knots_;
  T* const values_;
  Cell* const cells_;
};

}  // namespace kanext::cpu::KANEXT_ISA
