// What the CUDA backend offers. Every function only enqueues work on the given stream.
//
// The grid and all sums have the accumulator dtype: float64 for a float64 layer, and float32 for
// the others. No dimension is empty.
#pragma once

#include <array>
#include <cstdint>

#include "../layer.h"

namespace kanext::cuda {

struct Gpu {
  int device;
  int multiprocessor_count;
  int shared_bytes;   // the maximum for one block
  int feature_level;  // of the kernels that this GPU loads: 0, 80 (mma.sync) or 90 (wgmma)
  void* stream;
};

// Throws if this build's kernels cannot run on `device`.
Gpu get_gpu(int device);

// A spatial axis of a convolution.
struct Axis {
  int size = 1;  // of x
  int kernel = 1, step = 1, before = 0, after = 0, dilation = 1;
  int64_t x_stride = 0, y_stride = 0, grad_x_stride = 0;

  int get_padded_size() const { return before + size + after; }
  int get_output_size() const {
    return (get_padded_size() - dilation * (kernel - 1) - 1) / step + 1;
  }
};

// A convolution, or with the default axes a linear layer. `rows` counts images, `inputs` and
// `outputs` count a group's channels, and the parameters are (groups * outputs, *kernel, inputs).
struct Operation : Layer {
  Dtype parameter_dtype;  // `dtype` is that of x and grad_x
  Dtype output_dtype;     // of y and grad_y, and of the products on tensor cores
  bool allows_tf32;
  const void* bias;  // or null
  int groups;
  bool pads_with_zeros;      // otherwise taps in the padding add nothing
  std::array<Axis, 3> axes;  // the innermost first
};

enum class Algorithm { gather, mma, wgmma };
enum class Pass { forward, input_gradient, parameter_gradients };

struct Workspace {
  void* data;
  int64_t byte_count;
};

bool is_supported(const Gpu&, const Operation&, Algorithm, Pass);

// Runs one pass with a fused algorithm. `y` is the result of the forward pass, and grad_y in the
// others. Returns the bytes of workspace that it needs, and launches nothing if it has fewer.
int64_t run_pass(const Gpu&, const Operation&, Algorithm, Pass, const Strided& y,
                 const Strided& grad_x, const Gradients&, const Workspace&);

// For products by cuBLAS and cuDNN. A row of packed weights or of the expanded basis has
// `padded_inputs` inputs, each with its basis functions and then, if there is a base weight, SiLU.
// `packed` and `values` have the output dtype, and `gradient` the accumulator dtype.
void pack(const Gpu&, const Operation&, int padded_inputs, void* packed);
void unpack(const Gpu&, const Operation&, int padded_inputs, void* gradient, const Gradients&);
void expand(const Gpu&, const Operation&, int padded_inputs, void* values);
void contract(const Gpu&, const Operation&, int padded_inputs, const void* gradient, void* grad_x);

}  // namespace kanext::cuda
