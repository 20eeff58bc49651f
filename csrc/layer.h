// What every backend is told about a call. Python owns the memory and has checked it.
#pragma once

#include <cstdint>

namespace kanext {

enum class Dtype { float32, float64, float16, bfloat16 };
enum class Family { bspline, rbf, rswaf };

constexpr int kMaxDegree = 5;
constexpr int kMaxDerivative = 8;

// Strides count elements and may be zero.
struct Strided {
  const void* data;
  int64_t row_stride;
  int64_t column_stride;
};

// A batch of inputs, and the functions to evaluate on them.
struct Basis {
  Dtype dtype;
  int64_t rows;
  int64_t inputs;
  Strided x;  // (rows, inputs)
  Family family;
  int degree;           // B-splines only
  double width;         // radial bases only; 0 stands for the mean spacing of each input's centres
  const void* grid;     // (inputs, points): knots or centres
  int64_t grid_stride;  // 0 when all inputs share one grid
  int points;
  int size;  // functions per input
  // For higher derivatives: every term is differentiated `order` more times, and
  // multiplied by `factors` (rows, inputs) if there are any.
  int order = 0;
  Strided factors = {};
};

// y[b, o] = Σ_i base[o, i] silu(x[b, i]) + scaler[o, i] Σ_j weight[o, i, j] B_j(x[b, i])
struct Layer : Basis {
  int64_t outputs;
  const void* weight;  // (outputs, inputs, size)
  const void* scaler;  // (outputs, inputs), or null for ones
  const void* base;    // (outputs, inputs), or null for zeros
};

// Shaped like the parameters. Those that are null are not computed.
struct Gradients {
  void* weight;
  void* scaler;
  void* base;
};

}  // namespace kanext
