// Linear layers on a few rows, which would not repay packing the weights into a table.
//
// The weights are read where they lie. An edge's live coefficients follow each other in memory, so
// each row and input has a few `Quad`s of basis values, and the place in an edge that each meets.
#pragma once

#include "values.h"

namespace kanext::cpu::KANEXT_ISA {

template <class T>
class Direct {
  typedef T Quad __attribute__((vector_size(4 * sizeof(T))));
  static constexpr int kOutputs = 4;       // at once
  static constexpr int kPanelQuads = 512;  // of a row
  static constexpr int kEvaluated = 16;    // inputs at once
  static constexpr int kMaxRows = 64;

 public:
  // Whether this is quicker than a table, by a rough count of cycles for each input. The pass
  // for the parameters' gradients `writes`.
  static bool suits(const Layer& layer, bool writes) {
    const Terms terms(layer, layer.base);
    const double quads = quads_of(terms), effort = writes ? 2.4 : 1;
    const double direct = layer.rows * quads * (20 + layer.outputs * 1.3 * effort);
    const double packing = (layer.size + 2) * (1 + 0.15 * kLanes<T>)*effort;
    const double table =
        ceil_div(layer.outputs, kLanes<T>) * (packing + layer.rows * terms.count * 0.3);
    return layer.size >= 4 && layer.rows <= kMaxRows && quads <= kPanelQuads && direct < table;
  }

  Direct(const Layer& layer, Range inputs)
      : layer_(layer),
        x_(layer.x),
        terms_(layer, layer.base),
        quads_(quads_of(terms_)),
        panels_(Split::at_most(inputs, kPanelQuads / quads_)),
        pitch_(panels_.step * quads_),
        values_(layer, x_, terms_, kEvaluated),
        bases_(scratch<T>(Use::planes, layer.rows * pitch_ * 4)),
        silu_(scratch<T>(Use::lines, layer.rows * panels_.step)),
        places_(scratch<Place>(Use::offsets, layer.rows * pitch_)),
        ones_(scratch<T>(Use::factors, panels_.step)) {
    for (int64_t n = 0; n < panels_.step; ++n) ones_[n] = 1;
  }

  void forward(T* y) {
    std::memset(y, 0, layer_.rows * layer_.outputs * sizeof(T));
    for_each_block(
        0, [](Range) {},
        [&](Range inputs, Range outputs, const Edges* edges, int64_t row) {
          Quad sums[kOutputs] = {};
          const Place* places = places_ + row * pitch_;
          const T* bases = bases_ + row * pitch_ * 4;
          for (int64_t n = 0; n < inputs.size * quads_; ++n) {
            const Place at = places[n];
            const Quad values = in(bases + 4 * n)->quad;
            KANEXT_UNROLL
            for (int o = 0; o < kOutputs; ++o) {
              sums[o] +=
                  in(edges[o].weight + at.offset)->quad * (values * edges[o].scaler[at.input]);
            }
          }
          if (terms_.base) {
            const T* silu = silu_ + row * panels_.step;
            int64_t n = 0;
            for (; n + 4 <= inputs.size; n += 4) {
              KANEXT_UNROLL
              for (int o = 0; o < kOutputs; ++o)
                sums[o] += in(edges[o].base + n)->quad * in(silu + n)->quad;
            }
            for (; n < inputs.size; ++n) {
              KANEXT_UNROLL
              for (int o = 0; o < kOutputs; ++o) sums[o] += Quad{edges[o].base[n] * silu[n]};
            }
          }
          KANEXT_UNROLL
          for (int o = 0; o < kOutputs; ++o) {
            if (o < outputs.size) y[row * layer_.outputs + outputs.begin + o] += total(sums[o]);
          }
        });
  }

  void input_gradient(const Strided& grad_y, T* grad_x) {
    // Each row's weights, summed over the outputs with its gradient.
    const int64_t row_size = 4 * pitch_ + panels_.step;
    T* const all_sums = scratch<T>(Use::sums, layer_.rows * row_size);
    std::memset(all_sums, 0, layer_.rows * row_size * sizeof(T));
    auto finish = [&](Range inputs) {
      for (int64_t row = 0; row < layer_.rows; ++row) {
        const T* sums = all_sums + row * row_size;
        const T* bases = bases_ + row * pitch_ * 4;
        for (int64_t input = 0, n = 0; input < inputs.size; ++input) {
          T slope = terms_.base ? sums[4 * pitch_ + input] * silu_[row * panels_.step + input] : 0;
          for (int k = 0; k < quads_; ++k, n += 4)
            slope += total(in(sums + n)->quad * in(bases + n)->quad);
          grad_x[row * layer_.inputs + inputs.begin + input] = slope;
        }
      }
      std::memset(all_sums, 0, layer_.rows * row_size * sizeof(T));
    };
    for_each_block(1, finish, [&](Range inputs, Range outputs, const Edges* edges, int64_t row) {
      T factors[kOutputs];
      for (int o = 0; o < kOutputs; ++o) {
        factors[o] = o < outputs.size ? entry(grad_y, row, outputs.begin + o) : 0;
      }
      const Place* places = places_ + row * pitch_;
      T* __restrict sums = all_sums + row * row_size;
      for (int64_t n = 0; n < inputs.size * quads_; ++n) {
        const Place at = places[n];
        Quad sum = in(sums + 4 * n)->quad;
        KANEXT_UNROLL
        for (int o = 0; o < kOutputs; ++o) {
          sum += in(edges[o].weight + at.offset)->quad * factors[o] * edges[o].scaler[at.input];
        }
        in(sums + 4 * n)->quad = sum;
      }
      for (int64_t n = 0; n < inputs.size * terms_.base; ++n) {
        KANEXT_UNROLL
        for (int o = 0; o < kOutputs; ++o) sums[4 * pitch_ + n] += factors[o] * edges[o].base[n];
      }
    });
  }

  void parameter_gradients(const Strided& grad_y, const Gradients& gradients) {
    auto add = [&](Range inputs, Range outputs, const Edges* edges, int64_t row) {
      const Place* places = places_ + row * pitch_;
      const T* bases = bases_ + row * pitch_ * 4;
      const int64_t count = inputs.size * quads_;
      for (int o = 0; o < outputs.size; ++o) {
        const T factor = entry(grad_y, row, outputs.begin + o);
        const Edges own = edges[o];
        auto target = [&](void* gradient, int64_t size) {
          T* const at = static_cast<T*>(gradient) +
                        ((outputs.begin + o) * layer_.inputs + inputs.begin) * size;
          if (row == 0) std::memset(at, 0, inputs.size * size * sizeof(T));
          return at;
        };
        if (gradients.weight) {
          T* __restrict weight = target(gradients.weight, layer_.size);
          for (int64_t n = 0; n < count; ++n) {
            const Place at = places[n];
            in(weight + at.offset)->quad += in(bases + 4 * n)->quad * factor * own.scaler[at.input];
          }
        }
        if (gradients.scaler) {
          T* __restrict scaler = target(gradients.scaler, 1);
          for (int64_t n = 0; n < count; ++n) {
            const Place at = places[n];
            scaler[at.input] +=
                factor * total(in(own.weight + at.offset)->quad * in(bases + 4 * n)->quad);
          }
        }
        if (gradients.base) {
          T* __restrict base = target(gradients.base, 1);
          const T* silu = silu_ + row * panels_.step;
          for (int64_t n = 0; n < inputs.size; ++n) base[n] += factor * silu[n];
        }
      }
    };
    for_each_block(0, [](Range) {}, add);
  }

 private:
  struct Place {
    int32_t input, offset;  // from the start of the panel
  };

  // One output's, from the start of the panel.
  struct Edges {
    const T *weight, *scaler, *base;
  };

  static int quads_of(Terms terms) { return ceil_div(terms.count - terms.base, 4); }

  // Clang assumes a vector's full alignment through a reference, whatever its typedef says.
  struct __attribute__((packed, may_alias)) Unaligned {
    Quad quad;
  };

  static KANEXT_INLINE const Unaligned* in(const T* at) {
    return reinterpret_cast<const Unaligned*>(at);
  }
  static KANEXT_INLINE Unaligned* in(T* at) { return reinterpret_cast<Unaligned*>(at); }
  static KANEXT_INLINE T total(const Quad& q) { return (q[0] + q[2]) + (q[1] + q[3]); }

  static T entry(const Strided& matrix, int64_t row, int64_t column) {
    return static_cast<const T*>(
        matrix.data)[row * matrix.row_stride + column * matrix.column_stride];
  }

  // Calls visit(inputs, outputs, their edges, row) for all of a panel, and then finish(inputs). A
  // last block with too few outputs repeats one.
  template <class Finish, class Visit>
  KANEXT_INLINE void for_each_block(int derivative, const Finish& finish, const Visit& visit) {
    for (int64_t panel = 0; panel < panels_.count; ++panel) {
      const Range inputs = panels_[panel];
      evaluate(inputs, derivative);
      for (int64_t first = 0; first < layer_.outputs; first += kOutputs) {
        const Range outputs = {first, min(kOutputs, layer_.outputs - first)};
        Edges edges[kOutputs];
        for (int o = 0; o < kOutputs; ++o) {
          const int64_t edge = (first + min(o, outputs.size - 1)) * layer_.inputs + inputs.begin;
          edges[o] = {static_cast<const T*>(layer_.weight) + edge * layer_.size,
                      layer_.scaler ? static_cast<const T*>(layer_.scaler) + edge : ones_,
                      layer_.base ? static_cast<const T*>(layer_.base) + edge : nullptr};
        }
        for (int64_t row = 0; row < layer_.rows; ++row) visit(inputs, outputs, edges, row);
      }
      finish(inputs);
    }
  }

  void evaluate(Range inputs, int derivative) {
    const int size = layer_.size, live = terms_.count - terms_.base;
    for (int input = 0; input < inputs.size; ++input) {
      const int column = input % kEvaluated;
      if (column == 0) {
        const Range some = {inputs.begin + input, min(kEvaluated, inputs.size - input)};
        values_.evaluate({0, layer_.rows}, some, derivative);
      }
      for (int64_t row = 0; row < layer_.rows; ++row) {
        const T* values = values_.of(column) + row;
        if (terms_.base) silu_[row * panels_.step + input] = *values, values += kValuePitch;
        const int first = terms_.window ? values_.cells(column)[row] - layer_.degree : 0;
        for (int term = 0, n = row * pitch_ + input * quads_; term < live; term += 4, ++n) {
          // At an end of the edge the quad moves inwards, and its other lanes are zero.
          const int start = max(0, min(first + term, size - 4));
          places_[n] = {input, input * size + start};
          for (int lane = 0; lane < 4; ++lane) {
            const int own = start + lane - first;
            const bool is_live = own >= term && own < min(term + 4, live);
            bases_[4 * n + lane] = is_live ? values[own * kValuePitch] : 0;
          }
        }
      }
    }
  }

  const Layer& layer_;
  const Matrices<T> x_;
  const Terms terms_;
  const int quads_;  // of an input
  const Split panels_;
  const int64_t pitch_;  // quads from row to row
  Values<T> values_;
  T* const bases_;
  T* const silu_;
  Place* const places_;
  T* const ones_;
};

}  // namespace kanext::cpu::KANEXT_ISA
