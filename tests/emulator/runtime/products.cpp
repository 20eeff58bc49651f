#include "products.h"

#include <bit>

namespace emulator {
namespace {

using HalfRow = double __attribute__((vector_size(kTileColumns / 2 * sizeof(double))));

template <Format kFormat>
float decode_value(uint32_t word, int index) {
  if constexpr (kFormat == Format::tf32) return __uint_as_float(word & ~0x1fffu);
  if constexpr (kFormat == Format::bf16) return __uint_as_float(word >> 16 * index << 16);
  return std::bit_cast<_Float16>(uint16_t(word >> 16 * index));
}

template <class Body>
void dispatch_format(Format format, const Body& body) {
  if (format == Format::f16) body.template operator()<Format::f16>();
  if (format == Format::bf16) body.template operator()<Format::bf16>();
  if (format == Format::tf32) body.template operator()<Format::tf32>();
}

// Tensor cores drop the low 13 bits, which would bias a product of unrounded operands.
void check_tf32(const uint32_t* words, int word_count) {
  uint32_t all_bits = 0;
  for (int n = 0; n < word_count; ++n) all_bits |= words[n] << 1 > 0xff000000u ? 0 : words[n];
  if (all_bits & 0x1fff) fail("a TF32 operand was not rounded");
}

// Two increasing 2-bit indices of 16-bit elements. In TF32 they are the halves of one element.
bool is_valid_metadata(Format format, unsigned nibble) {
  return format == Format::tf32 ? nibble == 0b0100 || nibble == 0b1110 : nibble % 4 < nibble / 4;
}

// Toward zero, to the 24 bits of a float.
float truncate_sum(double sum) {
  return std::bit_cast<double>(std::bit_cast<uint64_t>(sum) >> 29 << 29);
}

}  // namespace

MatrixA::MatrixA(Shape shape, Lanes<const Fragments> lanes) : shape_(shape) {
  dispatch_format(shape.format, [&]<Format kFormat> {
    constexpr int kPerWord = kFormat == Format::tf32 ? 1 : 2;
    for (unsigned lane = 0; lane < kWarpSize; ++lane) {
      const int group = lane / 4, thread_in_group = lane % 4;
      if (kFormat == Format::tf32) check_tf32(lanes[lane]->a, 4);
      for (int index = 0; index < 4; ++index) {
        const int row = group + 8 * (index % 2), word = thread_in_group + 4 * (index / 2);
        unsigned nibble = 0;
        if (shape.selector != kDense) {
          // A pair of lanes has the two halves of k, each with 16 bits for each of its two rows.
          const int source = 4 * group + 2 * shape.selector + index / 2;
          nibble = lanes[source]->metadata >> (16 * (index % 2) + 4 * thread_in_group) & 15;
          if (!is_valid_metadata(kFormat, nibble)) {
            fail("invalid or unordered sparse metadata: nibble %#x of %#010x in lane %d", nibble,
                 lanes[source]->metadata, source);
          }
        }
        for (int n = 0; n < kPerWord; ++n) {
          const int element = kPerWord * word + n;
          values_[row][element] = decode_value<kFormat>(lanes[lane]->a[index], n);
          indices_[row][element] = shape.selector == kDense
                                       ? element
                                       : (4 * word + (nibble >> 2 * n & 3)) * kPerWord / 2;
        }
      }
    }
  });
}

void MatrixA::multiply(const CoreMatrix* b, float (&sums)[kWarpSize][4]) const {
  dispatch_format(shape_.format, [&]<Format kFormat> {
    constexpr int kPerWord = kFormat == Format::tf32 ? 1 : 2;
    HalfRow b_rows[32][2];
    for (int matrix = 0; matrix < shape_.get_core_matrix_count(); ++matrix) {
      if (kFormat == Format::tf32) check_tf32(b[matrix].words[0], 4 * kTileColumns);
      for (int k = 0; k < 4 * kPerWord; ++k) {
        for (int column = 0; column < kTileColumns; ++column) {
          b_rows[4 * kPerWord * matrix + k][column / 4][column % 4] =
              decode_value<kFormat>(b[matrix].words[column][k / kPerWord], k % kPerWord);
        }
      }
    }
    // Products are exact, and each instruction truncates its sum once.
    for (int row = 0; row < kRowCount; ++row) {
      HalfRow totals[2] = {};
      for (int element = 0; element < 8 * kPerWord; ++element) {
        const HalfRow* const b_row = b_rows[indices_[row][element]];
        for (int half = 0; half < 2; ++half) totals[half] += values_[row][element] * b_row[half];
      }
      for (int column = 0; column < kTileColumns; ++column) {
        float& sum = sums[row % 8 * 4 + column / 2][row / 8 * 2 + column % 2];
        sum = truncate_sum(sum + totals[column / 4][column % 4]);
      }
    }
  });
}

}  // namespace emulator
