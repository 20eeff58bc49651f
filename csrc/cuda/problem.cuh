// What the kernels compute: a linear layer whose matrices are views with affine, mixed-radix
// indices. passes.cu turns each pass of a convolution into one.
#pragma once

#include <initializer_list>

#include "common.cuh"

namespace kanext::cuda {

constexpr int64_t kMaximumColumns = 1 << 29;    // of x and y, which leaves room for padding
constexpr int64_t kMaximumRowStride = 1 << 24;  // of grad_y, which a kernel keeps in 32 bits

// Division of numbers below 2^31 by a multiplication (Granlund and Montgomery, 1994).
struct Divisor {
  Divisor() = default;

  explicit Divisor(int64_t divisor) : value(std::clamp<int64_t>(divisor, 1, INT32_MAX)) {
    while (int64_t{1} << shift < value) ++shift;
    multiplier = (((uint64_t{1} << shift) - value) << 32) / value + 1;
  }

  KANEXT_INLINE int divide(int n) const { return (__umulhi(n, multiplier) + n) >> shift; }
  KANEXT_INLINE int get_remainder(int n) const { return n - divide(n) * value; }

  int value = 1;
  uint32_t multiplier = 1, shift = 0;
};

// Maps a flat index over up to four dimensions to an offset in elements.
struct Layout {
  struct Dimension {
    int64_t size, stride;
  };

  Layout() = default;

  // The innermost dimension first.
  Layout(std::initializer_list<Dimension> dimensions) {
    int64_t inner_size = 1, inner_span = 0;
    int count = 0;
    for (const auto [size, dimension_stride] : dimensions) {
      if (size == 1) continue;
      if (inner_size == 1) {
        stride = dimension_stride;
      } else if (dimension_stride != inner_span) {
        is_linear = false;
        periods[count] = Divisor(inner_size);
        jumps[count++] = dimension_stride - inner_span;
      }
      inner_size *= size;
      inner_span = size * dimension_stride;
    }
  }

  // Unless the layout is linear, `index` is below 2^31.
  template <class Index>
  KANEXT_INLINE int64_t get_offset(Index index) const {
    int64_t offset = index * stride;
    if (is_linear) return offset;
    KANEXT_UNROLL
    for (int n = 0; n < 3; ++n) offset += periods[n].divide(index) * jumps[n];
    return offset;
  }

  // Whether each aligned run of `count` indices is contiguous, and starts at a multiple of `count`.
  bool has_aligned_runs(int count) const {
    bool result = stride == 1;
    for (int n = 0; n < 3; ++n) {
      result &= jumps[n] == 0 || (periods[n].value % count == 0 && jumps[n] % count == 0);
    }
    return result;
  }

  bool has_multiples_of(int count) const {
    return (stride % count | jumps[0] % count | jumps[1] % count | jumps[2] % count) == 0;
  }

  int64_t stride = 0;
  bool is_linear = true;
  Divisor periods[3];     // after every so many indices...
  int64_t jumps[3] = {};  // ...the offset moves by this much more
};

// A matrix, or one for each group of a convolution.
struct View {
  KANEXT_INLINE int64_t get_offset(int64_t row, int column) const {
    return rows.get_offset(row) + columns.get_offset(column);
  }

  template <class C>
  KANEXT_INLINE C read(int64_t offset) const {
    return cuda::read<C>(data, dtype, offset);
  }

  template <class C>
  KANEXT_INLINE void write(int64_t offset, C value) const {
    cuda::write(data, dtype, offset, value);
  }

  // Whether `count` columns at a time can move as an aligned vector.
  bool is_vectorizable(int column_count, int count) const {
    return column_count % count == 0 && columns.has_aligned_runs(count) &&
           rows.has_multiples_of(count) && group_stride % count == 0 &&
           reinterpret_cast<uintptr_t>(data) % (count * get_item_size(dtype)) == 0;
  }

  void* data = nullptr;
  Dtype dtype = Dtype::float32;
  Layout rows, columns;
  int64_t group_stride = 0;
};

// Moves a pointer, unless it is null, by `count` elements.
template <class Pointer>
KANEXT_HOST_DEVICE void advance(Pointer*& pointer, Dtype dtype, int64_t count) {
  if (pointer) pointer = (Pointer*)((const char*)pointer + count * get_item_size(dtype));
}

struct Problem {
  template <class C>
  KANEXT_INLINE const C* get_grid(int input) const {
    return static_cast<const C*>(grid) + channels.get_remainder(input) * grid_stride;
  }

  // The row of the parameters that a column of y belongs to, or -1 if the column is padding.
  KANEXT_INLINE int get_parameter_row(int output) const {
    const int tap = tap_outputs.divide(output), channel = output - tap * tap_outputs.value;
    return tap < tap_count && channel < output_channels ? channel * tap_count + tap : -1;
  }

  KANEXT_HOST_DEVICE Dtype get_accumulator_dtype() const {
    return x.dtype == Dtype::float64 ? Dtype::float64 : Dtype::float32;
  }

  KANEXT_HOST_DEVICE Problem select_group(int64_t group) const {
    Problem result = *this;
    const int64_t edge = group * group_edges;
    result.group_count = 1;
    advance(result.grid, get_accumulator_dtype(), group * channels.value * grid_stride);
    advance(result.weight, parameter_dtype, edge * size);
    advance(result.scaler, parameter_dtype, edge);
    advance(result.base, parameter_dtype, edge);
    advance(result.bias, parameter_dtype, group * output_channels);
    advance(result.gradients.weight, parameter_dtype, edge * size);
    advance(result.gradients.scaler, parameter_dtype, edge);
    advance(result.gradients.base, parameter_dtype, edge);
    advance(result.x.data, x.dtype, group * x.group_stride);
    advance(result.y.data, y.dtype, group * y.group_stride);
    advance(result.grad_x.data, grad_x.dtype, group * grad_x.group_stride);
    return result;
  }

  int64_t rows;
  int inputs, outputs, group_count;
  View x, y, grad_x;  // y is grad_y in the backward passes
  Strided factors;    // like x, or null; see `Basis`

  Family family;  // these are as in `Basis`
  int degree, points, size, order;
  double width;
  const void* grid;
  int64_t grid_stride;
  Divisor channels;  // the inputs repeat the grid's rows with this period

  Dtype parameter_dtype;
  bool allows_tf32;
  const void *weight, *scaler, *base, *bias;
  Gradients gradients;
  int64_t group_edges;
  // The outputs are `tap_count` runs of `tap_outputs`, of which `output_channels` are not padding.
  int tap_count, output_channels;
  Divisor tap_outputs;

  // If `line_outputs` is not 0, the forward pass folds the 3 taps along a line into its columns.
  // The rows of x are then lines of `line_outputs` + 2 padded pixels, and its columns the other
  // taps.
  int line_outputs;
  Divisor line_pixels;
};

constexpr int kFoldedTaps = 3;

// Where the sums for one output lie in a row of `width` partial gradients. An input has `terms`
// consecutive sums for each chunk of `chunk_size` functions. SiLU's follows those of chunk 0.
struct GradientLayout {
  int chunk_size, terms;
  int64_t chunk_stride, width;
};

// reduce.cu
// y = bias + the sum of `partials` (splits, rows, pitch), for one group.
void reduce_outputs(Context&, const Problem&, float* partials, int split_count, int pitch);
// The parameters' gradients from `partials` (groups, splits, outputs, width), which it overwrites.
void reduce_gradients(Context&, const Problem&, void* partials, int split_count,
                      const GradientLayout&);

namespace gather {
bool is_supported(const Gpu&, const Operation&, Pass);
void run_pass(Context&, const Problem&, Pass);
}  // namespace gather

// For one group. In the backward passes, grad_y must be vectorizable in 16 bytes. For the
// parameters' gradients, the rows of x and of grad_y must be linear.
namespace tensor {
template <bool kIsHopper>
void run_forward(Context&, const Problem&);
template <bool kIsHopper>
void run_input_gradient(Context&, const Problem&);
template <bool kIsHopper>
void run_parameter_gradients(Context&, const Problem&);
}  // namespace tensor

// passes.cu: a linear layer on x, without y.
Problem make_problem(const Operation&);

}  // namespace kanext::cuda
