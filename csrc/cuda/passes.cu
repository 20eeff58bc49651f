// Turns each pass of a convolution into a linear layer over views, and runs it.
//
// Forward, a row is an output pixel, and the inputs are the channels of each tap. Backward, a row
// is an input pixel, and the outputs are the channels of each tap, so the basis is evaluated once
// for each pixel. For that, grad_y is copied onto the lattice of the padded input, with zeros
// between and after its pixels. A tap is then a constant negative offset: one that crosses the
// start of a line lands on the zeros at the end of the previous line.

#include <functional>
#include <ptx.cuh>

#include "images.cuh"

namespace kanext::cuda {
namespace {

// The host reads the feature level of the code that a GPU loads from this bound.
__global__ void __launch_bounds__(kWarp * (1 + ptx::kFeatureLevel / 10)) probe_kernel() {}

int64_t multiply_all(const Triple& sizes) { return sizes[0] * sizes[1] * sizes[2]; }

class Lowering {
 public:
  Lowering(const Operation& operation, Algorithm algorithm)
      : operation_(operation),
        algorithm_(algorithm),
        uses_tensor_cores_(algorithm != Algorithm::gather) {}

  int64_t count_taps() const { return multiply_all(collect(&Axis::kernel)); }

  int64_t count_padded_pixels() const {
    return operation_.rows * multiply_all(collect(&Axis::get_padded_size));
  }

  // Of the zeros before the first image of the embedded grad_y: the largest offset of a tap.
  int64_t count_margin_pixels() const {
    int64_t count = 0;
    for (int n = 2; n >= 0; --n) {
      const Axis& axis = operation_.axes[n];
      count = count * axis.get_padded_size() + int64_t{axis.dilation} * (axis.kernel - 1);
    }
    return count;
  }

  bool is_pointwise() const {
    return count_taps() == 1 && !is_padded() && multiply_all(collect(&Axis::step)) == 1;
  }

  Problem lower_forward(Context& context, const Strided& y) const {
    Problem problem = make_problem(operation_);
    const Triple dilations = collect(&Axis::dilation);
    Triple kernel = collect(&Axis::kernel), sizes = collect(&Axis::get_output_size);
    problem.y = get_outputs(y).get_view(sizes);
    if (should_fold_taps()) {
      problem.line_outputs = sizes[0];
      sizes[0] += kFoldedTaps - 1;
      problem.line_pixels = Divisor(sizes[0]);
      kernel[0] = 1;
    }
    Images x = get_inputs(operation_.x, &Axis::x_stride);
    // Every tap reads x again, which repays a copy that allows vector loads.
    const bool gains_vectors = uses_tensor_cores_ && count_taps() > 1 && x.channel_count % 8 == 0 &&
                               !x.get_view(x.sizes).is_vectorizable(x.channel_count, 4);
    if (is_padded() || gains_vectors) x = pad_inputs(context, x);

    problem.rows = operation_.rows * multiply_all(sizes);
    problem.inputs = multiply_all(kernel) * x.channel_count;
    problem.x = x.get_view(sizes, collect(&Axis::step));
    problem.x.columns = {{x.channel_count, x.channel_stride},
                         {kernel[0], x.strides[0] * dilations[0]},
                         {kernel[1], x.strides[1] * dilations[1]},
                         {kernel[2], x.strides[2] * dilations[2]}};
    return problem;
  }

  Problem lower_input_gradient(Context& context, const Strided& grad_y,
                               const Strided& grad_x) const {
    const Triple sizes = collect(&Axis::size);
    Problem problem = lower_backward(context, grad_y, sizes, collect(&Axis::before));
    problem.x = get_inputs(operation_.x, &Axis::x_stride).get_view(sizes);
    problem.grad_x = get_inputs(grad_x, &Axis::grad_x_stride).get_view(sizes);
    return problem;
  }

  Problem lower_parameter_gradients(Context& context, const Strided& grad_y,
                                    const Gradients& gradients) const {
    const Triple sizes = collect(&Axis::get_padded_size);
    Problem problem = lower_backward(context, grad_y, sizes, {});
    Images x = get_inputs(operation_.x, &Axis::x_stride);
    if (is_padded() || (uses_tensor_cores_ && !x.get_pixels(sizes).is_linear)) {
      x = pad_inputs(context, x);
    }
    problem.x = x.get_view(sizes);
    problem.gradients = gradients;
    return problem;
  }

 private:
  template <class Member>
  Triple collect(Member member) const {
    const auto& [first, second, third] = operation_.axes;
    return {std::invoke(member, first), std::invoke(member, second), std::invoke(member, third)};
  }

  // See tensor/forward.cu. float32 products leave no registers for the wider tile.
  bool should_fold_taps() const {
    const Axis& axis = operation_.axes[0];
    return algorithm_ == Algorithm::wgmma && axis.kernel == kFoldedTaps && axis.step == 1 &&
           axis.dilation == 1 && operation_.outputs <= 64 &&
           (operation_.output_dtype != Dtype::float32 || operation_.allows_tf32);
  }

  bool is_padded() const { return collect(&Axis::get_padded_size) != collect(&Axis::size); }

  Images get_images(const Strided& tensor, Dtype dtype, int64_t channel_count, const Triple& sizes,
                    const Triple& strides) const {
    return {const_cast<void*>(tensor.data),
            dtype,
            operation_.rows,
            channel_count,
            operation_.groups,
            sizes,
            tensor.row_stride,
            tensor.column_stride,
            operation_.groups > 1 ? channel_count * tensor.column_stride : 0,
            strides};
  }

  Images get_inputs(const Strided& tensor, int64_t Axis::* stride) const {
    return get_images(tensor, operation_.dtype, operation_.inputs, collect(&Axis::size),
                      collect(stride));
  }

  Images get_outputs(const Strided& tensor) const {
    return get_images(tensor, operation_.output_dtype, operation_.outputs,
                      collect(&Axis::get_output_size), collect(&Axis::y_stride));
  }

  Images pad_inputs(Context& context, const Images& x) const {
    return embed_images(context, x,
                        {collect(&Axis::get_padded_size),
                         collect(&Axis::before),
                         {1, 1, 1},
                         0,
                         x.channel_count,
                         uses_tensor_cores_,
                         operation_.pads_with_zeros});
  }

  // With a row for each of `sizes` pixels of the padded input, from `starts` on.
  Problem lower_backward(Context& context, const Strided& grad_y, const Triple& sizes,
                         const Triple& starts) const {
    Problem problem = make_problem(operation_);
    Images y = get_outputs(grad_y);
    const int per_vector = uses_tensor_cores_ ? kVectorBytes / get_item_size(y.dtype) : 1;
    const View view = y.get_view(y.sizes);
    const bool suits_tensor_cores = view.is_vectorizable(y.channel_count, per_vector) &&
                                    view.rows.is_linear && view.rows.stride < kMaximumRowStride;
    if (!is_pointwise() || (uses_tensor_cores_ && !suits_tensor_cores)) {
      y = embed_images(context, y,
                       {collect(&Axis::get_padded_size),
                        {},
                        collect(&Axis::step),
                        count_margin_pixels(),
                        round_up(y.channel_count, per_vector),
                        uses_tensor_cores_,
                        true});
    }
    problem.rows = operation_.rows * multiply_all(sizes);
    problem.outputs = count_taps() * y.channel_count;
    problem.y = y.get_view(sizes);
    Layout::Dimension taps[3];
    for (int n = 0; n < 3; ++n) {
      advance(problem.y.data, y.dtype, starts[n] * y.strides[n]);
      taps[n] = {operation_.axes[n].kernel, -y.strides[n] * operation_.axes[n].dilation};
    }
    const Layout::Dimension channels = {y.channel_count, y.channel_stride};
    if (uses_tensor_cores_) {  // vector loads need consecutive channels
      problem.y.columns = {channels, taps[0], taps[1], taps[2]};
      problem.tap_count = count_taps();
      problem.tap_outputs = Divisor(y.channel_count);
    } else {  // the order of the parameters
      problem.y.columns = {taps[0], taps[1], taps[2], channels};
      problem.output_channels = problem.outputs;
      problem.tap_outputs = Divisor(problem.outputs);
    }
    return problem;
  }

  const Operation& operation_;
  const Algorithm algorithm_;
  const bool uses_tensor_cores_;
};

template <bool kIsHopper>
void run_on_tensor_cores(Context& context, const Problem& problem, Pass pass) {
  const int64_t used_bytes = context.used_bytes;
  for (int group = 0; group < problem.group_count; ++group) {
    context.used_bytes = used_bytes;  // the stream orders the groups, so they share the workspace
    const Problem part = problem.select_group(group);
    if (pass == Pass::forward) tensor::run_forward<kIsHopper>(context, part);
    if (pass == Pass::input_gradient) tensor::run_input_gradient<kIsHopper>(context, part);
    if (pass == Pass::parameter_gradients)
      tensor::run_parameter_gradients<kIsHopper>(context, part);
  }
}

}  // namespace

Gpu get_gpu(int device) {
  const DeviceGuard guard(device);
  Gpu gpu = {device};
  check_status(
      cudaDeviceGetAttribute(&gpu.multiprocessor_count, cudaDevAttrMultiProcessorCount, device));
  check_status(
      cudaDeviceGetAttribute(&gpu.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  cudaFuncAttributes attributes;  // asking loads the kernel, which fails if none suits this GPU
  check_status(cudaFuncGetAttributes(&attributes, probe_kernel));
  gpu.feature_level = (attributes.maxThreadsPerBlock / kWarp - 1) * 10;
  return gpu;
}

Problem make_problem(const Operation& operation) {
  if (operation.outputs >= kMaximumColumns)
    throw std::length_error("the layer has too many outputs");
  Problem problem = {operation.rows, int(operation.inputs), int(operation.outputs),
                     operation.groups};
  problem.x = {const_cast<void*>(operation.x.data), operation.dtype};
  problem.x.rows.stride = operation.x.row_stride;
  problem.x.columns.stride = operation.x.column_stride;
  problem.factors = operation.factors;
  problem.family = operation.family;
  problem.degree = operation.degree;
  problem.points = operation.points;
  problem.size = operation.size;
  problem.order = operation.order;
  problem.width = operation.width;
  problem.grid = operation.grid;
  problem.grid_stride = operation.grid_stride;
  problem.channels = Divisor(operation.inputs);
  problem.parameter_dtype = operation.parameter_dtype;
  problem.allows_tf32 = operation.allows_tf32;
  problem.weight = operation.weight;
  problem.scaler = operation.scaler;
  problem.base = operation.base;
  problem.bias = operation.bias;
  problem.group_edges = operation.outputs * operation.inputs;
  for (const Axis& axis : operation.axes) problem.group_edges *= axis.kernel;
  problem.tap_count = 1;
  problem.output_channels = operation.outputs;
  problem.tap_outputs = Divisor(operation.outputs);
  return problem;
}

bool is_supported(const Gpu& gpu, const Operation& operation, Algorithm algorithm, Pass pass) {
  const Lowering lowering(operation, algorithm);
  const int64_t columns = lowering.count_taps() * std::max(operation.inputs, operation.outputs + 8);
  const int64_t pixels = lowering.count_padded_pixels() + lowering.count_margin_pixels();
  const bool has_32_bit_rows = pixels < INT32_MAX - (1 << 20);
  if (columns >= kMaximumColumns || operation.groups > UINT16_MAX) return false;
  if (algorithm == Algorithm::gather) {
    return (has_32_bit_rows || (lowering.is_pointwise() && pixels == operation.rows)) &&
           gather::is_supported(gpu, operation, pass);
  }
  return gpu.feature_level >= (algorithm == Algorithm::wgmma ? 90 : 80) && has_32_bit_rows &&
         operation.groups * (operation.outputs + 8) < kMaximumRowStride &&
         operation.dtype != Dtype::float64 &&
         (operation.dtype == Dtype::float32 || operation.dtype == operation.output_dtype) &&
         operation.degree <= 3 && operation.order == 0 && !operation.factors.data;
}

int64_t run_pass(const Gpu& gpu, const Operation& operation, Algorithm algorithm, Pass pass,
                 const Strided& y, const Strided& grad_x, const Gradients& gradients,
                 const Workspace& workspace) {
  if (!is_supported(gpu, operation, algorithm, pass)) {
    throw std::invalid_argument("this CUDA algorithm does not support the layer");
  }
  const Lowering lowering(operation, algorithm);
  auto run = [&](bool is_dry_run) {
    // Any aligned address that is not null gives a dry run the real run's decisions.
    Context context = {
        gpu, is_dry_run ? reinterpret_cast<char*>(256) : static_cast<char*>(workspace.data),
        is_dry_run};
    const Problem problem = pass == Pass::forward ? lowering.lower_forward(context, y)
                            : pass == Pass::input_gradient
                                ? lowering.lower_input_gradient(context, y, grad_x)
                                : lowering.lower_parameter_gradients(context, y, gradients);
    if (algorithm == Algorithm::gather) gather::run_pass(context, problem, pass);
    if (algorithm == Algorithm::mma) run_on_tensor_cores<false>(context, problem, pass);
    if (algorithm == Algorithm::wgmma) run_on_tensor_cores<true>(context, problem, pass);
    return context.used_bytes;
  };
  const int64_t byte_count = run(true);
  if (byte_count > workspace.byte_count) return byte_count;
  const DeviceGuard guard(gpu.device);
  return run(false);
}

}  // namespace kanext::cuda
