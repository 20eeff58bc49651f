// Threads, scratch memory and the choice of instruction set.
//
// This code is compiled once, for the oldest processors. The kernels reach the standard library
// through it, because the linker would merge their own copies across instruction sets.
#pragma once

#include <cstddef>
#include <cstdint>

#include "../layer.h"

namespace kanext::cpu {

constexpr int kAxes = 3;  // convolutions with fewer have axes of length 1 in front

// A batch of images, and its strides in elements.
struct Images {
  void* data;
  int64_t image, channel, axes[kAxes];
};

// At tap k, output p meets input p + shift + k dilation.
struct Axis {
  int64_t inputs, outputs, taps, dilation, shift;
};

// A convolution of stride 1.
struct Convolution {
  // That of the first group, with an output for each output channel and tap. It has no x or rows.
  Layer layer;
  int64_t images, groups;
  Axis axes[kAxes];
  bool zeros;  // whether x is 0 beyond its ends; otherwise taps there add nothing
  bool adds;   // to y, instead of setting it
  Images x, grad_x;
  Images y;  // or its gradient; contiguous
};

struct Kernels {
  void (*expand)(const Basis&, int derivative, void* values);
  void (*forward)(const Layer&, void* y);
  void (*input_gradient)(const Layer&, const Strided& grad_y, void* grad_x);
  void (*parameter_gradients)(const Layer&, const Strided& grad_y, const Gradients&);
  void (*convolve)(const Convolution&);
  // Writes grad_x only at pixels that some output meets.
  void (*convolution_input_gradient)(const Convolution&);
  void (*convolution_parameter_gradients)(const Convolution&, const Gradients&);
};

struct InstructionSet {
  const char* name;
  bool supported;
  const Kernels* kernels;  // indexed by Dtype
};

// Fastest first, ended by a null name.
const InstructionSet* instruction_sets();

// Takes the addresses of torch_parallel_for and torch_get_num_threads.
void use_torch_threads(uintptr_t parallel_for, uintptr_t get_num_threads);
int thread_count();

// Runs task(0, context) ... task(count - 1, context) on at most `threads` threads.
void run_tasks(int64_t count, int threads, void (*task)(int64_t, const void*), const void* context);

// Each thread keeps one cache-sized buffer per use, so that calls neither allocate nor fault.
enum class Use {
  columns,
  knots,
  values,
  cells,
  table,
  factors,
  tiles,
  sums,
  order,
  ends,
  shifted,
  lines,
  runs,
  planes,
  weights,
  offsets,
  partials
};
void* scratch(Use, size_t bytes);

}  // namespace kanext::cpu
