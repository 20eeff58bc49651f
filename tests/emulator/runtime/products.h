// The fragment layouts and the arithmetic that mma.sync and wgmma share, for one warp's 16 rows.
//
// The layouts are those of the PTX ISA ("Matrix Fragments for mma.m16n8k16" and its sparse
// counterparts) and of CUTLASS (cute/atom/mma_traits_sm90_gmma.hpp and its sparse counterpart).
#pragma once

#include "warps.h"

namespace emulator {

constexpr int kRowCount = 16, kTileColumns = 8;

// One lane's registers.
struct Fragments {
  float* sums;
  const uint32_t* a;
  uint32_t metadata;
};

// 8 columns of B by 16 bytes of k. mma.sync holds one in a register of each lane.
struct CoreMatrix {
  uint32_t words[kTileColumns][4];
};

struct Shape {
  int get_values_per_word() const { return format == Format::tf32 ? 1 : 2; }
  int get_core_matrix_count() const { return selector == kDense ? 2 : 4; }  // along k
  int get_depth() const { return 4 * get_values_per_word() * get_core_matrix_count(); }
  uint64_t encode() const { return 4 * int(format) + selector + 1; }

  Format format;
  int selector;
};

class MatrixA {
 public:
  // Fails on invalid metadata.
  MatrixA(Shape, Lanes<const Fragments>);

  // Adds the product with 8 columns of B to `sums`, which has each lane's 4 accumulators.
  void multiply(const CoreMatrix* b, float (&sums)[kWarpSize][4]) const;

 private:
  Shape shape_;
  // The stored elements of each row, and the k of each.
  double values_[kRowCount][16];
  uint8_t indices_[kRowCount][16];
};

}  // namespace emulator
