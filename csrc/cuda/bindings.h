// The functions of kernels.h, on the tuples of kanext/ops/cuda/operation.py. They release the GIL,
// because a launch waits when the GPU's queue is full.
#pragma once

#include <vector>

#include "../arguments.h"
#include "kernels.h"

namespace kanext {

using GpuArgs = std::tuple<int, int, int, int>;
using AxisArgs = std::tuple<int, int, int, int, int, int, int64_t, int64_t, int64_t>;
using OperationArgs = std::tuple<LayerArgs, int, int, bool, uintptr_t, int, StridedArgs, int, bool,
                                 std::vector<AxisArgs>>;

inline cuda::Gpu unpack(const GpuArgs& args, uintptr_t stream) {
  const auto& [device, multiprocessor_count, shared_bytes, feature_level] = args;
  return {device, multiprocessor_count, shared_bytes, feature_level, pointer(stream)};
}

inline cuda::Operation unpack(const OperationArgs& args) {
  const auto& [layer, parameter_dtype, output_dtype, allows_tf32, bias, order, factors, groups,
               pads_with_zeros, axes] = args;
  cuda::Operation operation = {unpack(layer),       Dtype(parameter_dtype),
                               Dtype(output_dtype), allows_tf32,
                               pointer(bias),       groups,
                               pads_with_zeros,     {}};
  operation.order = order;
  operation.factors = unpack(factors);
  for (size_t n = 0; n < axes.size(); ++n) {
    operation.axes.at(n) =
        std::apply([](auto... fields) { return cuda::Axis{fields...}; }, axes[axes.size() - 1 - n]);
  }
  return operation;
}

inline void bind_cuda(py::module_ module) {
  using cuda::Algorithm, cuda::Pass, py::arg;
  auto define = [&](const char* name, auto function, auto... arguments) {
    module.def(name, function, py::call_guard<py::gil_scoped_release>(), arg("gpu"), arg("stream"),
               arg("operation"), arguments...);
  };
  module.attr("ARCHITECTURES") = KANEXT_CUDA;
  module.def(
      "get_gpu",
      [](int device) {
        const cuda::Gpu gpu = cuda::get_gpu(device);
        return GpuArgs(device, gpu.multiprocessor_count, gpu.shared_bytes, gpu.feature_level);
      },
      arg("device"));
  define(
      "is_supported",
      [](const GpuArgs& gpu, uintptr_t stream, const OperationArgs& operation, int algorithm,
         int pass) {
        return cuda::is_supported(unpack(gpu, stream), unpack(operation), Algorithm(algorithm),
                                  Pass(pass));
      },
      arg("algorithm"), arg("pass_index"));
  define(
      "run_pass",
      [](const GpuArgs& gpu, uintptr_t stream, const OperationArgs& operation, int algorithm,
         int pass, const StridedArgs& y, const StridedArgs& grad_x, const GradientArgs& gradients,
         uintptr_t workspace, int64_t workspace_bytes) {
        return cuda::run_pass(unpack(gpu, stream), unpack(operation), Algorithm(algorithm),
                              Pass(pass), unpack(y), unpack(grad_x), unpack(gradients),
                              {pointer(workspace), workspace_bytes});
      },
      arg("algorithm"), arg("pass_index"), arg("y"), arg("grad_x"), arg("gradients"),
      arg("workspace"), arg("workspace_bytes"));
  define(
      "pack",
      [](const GpuArgs& gpu, uintptr_t stream, const OperationArgs& operation, int padded_inputs,
         uintptr_t packed) {
        cuda::pack(unpack(gpu, stream), unpack(operation), padded_inputs, pointer(packed));
      },
      arg("padded_inputs"), arg("packed"));
  define(
      "unpack",
      [](const GpuArgs& gpu, uintptr_t stream, const OperationArgs& operation, int padded_inputs,
         uintptr_t gradient, const GradientArgs& gradients) {
        cuda::unpack(unpack(gpu, stream), unpack(operation), padded_inputs, pointer(gradient),
                     unpack(gradients));
      },
      arg("padded_inputs"), arg("gradient"), arg("gradients"));
  define(
      "expand",
      [](const GpuArgs& gpu, uintptr_t stream, const OperationArgs& operation, int padded_inputs,
         uintptr_t values) {
        cuda::expand(unpack(gpu, stream), unpack(operation), padded_inputs, pointer(values));
      },
      arg("padded_inputs"), arg("values"));
  define(
      "contract",
      [](const GpuArgs& gpu, uintptr_t stream, const OperationArgs& operation, int padded_inputs,
         uintptr_t gradient, uintptr_t grad_x) {
        cuda::contract(unpack(gpu, stream), unpack(operation), padded_inputs, pointer(gradient),
                       pointer(grad_x));
      },
      arg("padded_inputs"), arg("gradient"), arg("grad_x"));
}

}  // namespace kanext
