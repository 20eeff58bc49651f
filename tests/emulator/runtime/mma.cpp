// ldmatrix, mma.sync and mma.sp.

#include <cstring>

#include "products.h"
#include "shared_memory.h"

namespace emulator {
namespace {

struct Load {
  const unsigned char* row;
  uint32_t* words;
};

void distribute_rows(Lanes<Load> lanes) {
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      const unsigned char* const row = lanes[8 * matrix + lane / 4]->row;
      std::memcpy(lanes[lane]->words + matrix, row + lane % 4 * 4, 4);
    }
  }
}

struct Product : Fragments {
  Shape shape;
  const uint32_t* b;
};

void multiply_fragments(Lanes<Product> lanes) {
  const Shape shape = lanes[0]->shape;
  CoreMatrix b[4];
  float sums[kWarpSize][4];
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    for (int matrix = 0; matrix < shape.get_core_matrix_count(); ++matrix) {
      b[matrix].words[lane / 4][lane % 4] = lanes[lane]->b[matrix];
    }
    std::memcpy(sums[lane], lanes[lane]->sums, sizeof sums[lane]);
  }
  MatrixA(shape, reinterpret_cast<Lanes<const Fragments>>(lanes)).multiply(b, sums);
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    std::memcpy(lanes[lane]->sums, sums[lane], sizeof sums[lane]);
  }
}

}  // namespace

void instructions::load_matrices(uint32_t (&words)[4], uint32_t address) {
  Load load = {resolve_address("an ldmatrix row", address, current->rank, kVectorBytes), words};
  check_copies_complete("ldmatrix", load.row, kVectorBytes);
  report_read(load.row, kVectorBytes);
  execute_in_warp<distribute_rows>("waiting for the warp at ldmatrix", 0, load);
}

void mma(Format format, int selector, float* sums, const uint32_t* a, const uint32_t* b,
         uint32_t metadata) {
  Product product = {{sums, a, metadata}, {format, selector}, b};
  execute_in_warp<multiply_fragments>("waiting for the warp at mma", product.shape.encode(),
                                      product);
}

}  // namespace emulator
