// The parameter gradients.
//
// The gradient of a coefficient is the sum over rows of its basis value times grad_y. For each
// input, a block's rows are sorted by knot cell; the rows of one cell touch the same few lines of
// the table, which then stay in registers. A radial basis has a single cell.
#pragma once

#include "table.h"

namespace kanext::cpu::KANEXT_ISA {

constexpr int kScatterVectors = kRegisters / 8;
constexpr int kScatterTerms = 6;           // in registers at once
constexpr int kScatterOutputBytes = 1024;  // of a row of grad_y, per task
constexpr int kScatterInputs = 64;         // per task...
constexpr int kScatterBytes = 1 << 19;     // ...if their table fits this

// The gradients of some inputs and outputs, summed over some rows.
template <class T>
class Scatter {
  using V = Vector<T>;

 public:
  Scatter(const Layer& layer, const Rows<T>& tensors, Range rows, Range inputs, Range outputs)
      : tensors_(tensors),
        terms_(layer, layer.base),
        blocks_(Split::at_most(rows, kBlockRows, kLanes<T>)),
        inputs_(inputs),
        cell_count_(terms_.window ? layer.points - 1 : 1),
        tiles_(blocks_.step, outputs, kScatterVectors),
        values_(layer, tensors, terms_, inputs.size),
        table_(layer, terms_, inputs.size, tiles_.pitch, tiles_.outputs.count),
        order_(scratch<uint16_t>(Use::order, inputs.size * kValuePitch)),
        ends_(scratch<int>(Use::ends, inputs.size * (cell_count_ + 1))) {}

  void run(const Gradients& gradients) {
    const Split groups = Split::at_most({0, terms_.count}, kScatterTerms);
    for (int64_t block = 0; block < blocks_.count; ++block) {
      const Range rows = blocks_[block];
      tensors_.read_grad_y(rows, tiles_);
      values_.evaluate(rows, inputs_, 0);
      for (int64_t input = 0; input < inputs_.size; ++input) sort_rows(input, rows.size);
      for (int64_t tile = 0; tile < tiles_.outputs.count; ++tile) {
        for (int64_t group = 0; group < groups.count; ++group) {
          with_constant<kScatterVectors>(tiles_.vectors(tile), [&](auto vectors) {
            with_constant<kScatterTerms>(groups[group].size, [&](auto terms) {
              add_rows<decltype(vectors)::value, terms.value>(tile, groups[group].begin);
            });
          });
        }
      }
    }
    for (int64_t tile = 0; tile < tiles_.outputs.count; ++tile) {
      table_.unpack(inputs_, tiles_.outputs[tile], tile, gradients);
    }
  }

 private:
  uint16_t* order(int64_t input) const { return order_ + input * kValuePitch; }
  int* ends(int64_t input) const { return ends_ + input * (cell_count_ + 1); }

  // A counting sort: the rows of cell c end at order[ends[c]].
  void sort_rows(int64_t input, int rows) {
    uint16_t* const sorted = order(input);
    int* const end = ends(input);
    const int cell_count = cell_count_;
    if (cell_count == 1) {
      for (int row = 0; row < rows; ++row) sorted[row] = row;
      end[0] = rows;
      return;
    }
    const auto* cells = values_.cells(input);
    std::memset(end, 0, (cell_count + 1) * sizeof(int));
    for (int row = 0; row < rows; ++row) ++end[cells[row] + 1];
    for (int cell = 1; cell < cell_count; ++cell) end[cell] += end[cell - 1];
    for (int row = 0; row < rows; ++row) sorted[end[cells[row]]++] = row;
  }

  template <int Vectors, int Count>
  __attribute__((noinline)) void add_rows(int64_t tile, int first_term) const {
    const V* const grad_y = tiles_.of(tile);
    const int64_t pitch = table_.pitch;
    const int shared = terms_.shared, cell_count = cell_count_;
    for (int64_t input = 0; input < inputs_.size; ++input) {
      const T* values = values_.of(input) + int64_t{first_term} * kValuePitch;
      const uint16_t* sorted = order(input);
      const int* end = ends(input);
      V* const lines = table_.of(input, tile) + first_term * pitch;
      for (int cell = 0, next = 0; cell < cell_count; ++cell) {
        const int stop = end[cell];
        if (next == stop) continue;
        V sums[Count][Vectors] = {};
        do {
          const int64_t row = sorted[next];
          KANEXT_UNROLL
          for (int term = 0; term < Count; ++term) {
            KANEXT_UNROLL
            for (int v = 0; v < Vectors; ++v) {
              sums[term][v] += values[term * kValuePitch + row] * grad_y[row * pitch + v];
            }
          }
        } while (++next < stop);
        KANEXT_UNROLL
        for (int term = 0; term < Count; ++term) {
          V* line = lines + (first_term + term < shared ? term : term + cell) * pitch;
          KANEXT_UNROLL
          for (int v = 0; v < Vectors; ++v) line[v] += sums[term][v];
        }
      }
    }
  }

  const Rows<T>& tensors_;
  const Terms terms_;
  const Split blocks_;
  const Range inputs_;
  const int cell_count_;
  Tiles<T> tiles_;
  Values<T> values_;
  Table<T> table_;
  uint16_t* const order_;
  int* const ends_;
};

}  // namespace kanext::cpu::KANEXT_ISA
