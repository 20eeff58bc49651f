#pragma once

#include <string>
#include <vector>

#include "../arguments.h"
#include "runtime.h"

namespace kanext {

using ImagesArgs = std::array<int64_t, 3 + cpu::kAxes>;  // the address, and then the strides
using ConvolutionArgs =
    std::tuple<LayerArgs, int64_t, int64_t, std::array<std::array<int64_t, 5>, cpu::kAxes>, bool,
               bool, ImagesArgs, ImagesArgs, ImagesArgs>;

inline cpu::Convolution unpack(const ConvolutionArgs& args) {
  const auto& [layer, count, groups, axes, zeros, adds, x, grad_x, y] = args;
  auto axis = [](const std::array<int64_t, 5>& a) {
    return cpu::Axis{a[0], a[1], a[2], a[3], a[4]};
  };
  auto images = [](const ImagesArgs& a) {
    return cpu::Images{pointer(a[0]), a[1], a[2], {a[3], a[4], a[5]}};
  };
  return {unpack(layer), count, groups,    {axis(axes[0]), axis(axes[1]), axis(axes[2])},
          zeros,         adds,  images(x), images(grad_x),
          images(y)};
}

inline Layer unpack(const LayerArgs& args, int order, const StridedArgs& factors) {
  Layer layer = unpack(args);
  layer.order = order;
  layer.factors = unpack(factors);
  return layer;
}

inline void bind_cpu(py::module_ module) {
  static const cpu::InstructionSet* chosen = cpu::instruction_sets();
  while (!chosen->supported) ++chosen;
  static auto kernels = [](const Basis& basis) { return chosen->kernels[int(basis.dtype)]; };
  const py::call_guard<py::gil_scoped_release> without_gil;

  module.def("use_torch_threads", cpu::use_torch_threads);
  module.def("instruction_set", [] { return chosen->name; });
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (auto* set = cpu::instruction_sets(); set->name; ++set) {
      if (set->supported) names.push_back(set->name);
    }
    return names;
  });
  module.def("use_instruction_set", [](const std::string& name) {
    for (auto* set = cpu::instruction_sets(); set->name; ++set) {
      if (set->supported && name == set->name) chosen = set;
    }
  });

  module.def(
      "expand",
      [](const LayerArgs& args, int derivative, uintptr_t values) {
        const Basis basis = unpack(args);
        kernels(basis).expand(basis, derivative, pointer(values));
      },
      without_gil);
  module.def(
      "forward",
      [](const LayerArgs& args, uintptr_t y, int order, const StridedArgs& factors) {
        const Layer layer = unpack(args, order, factors);
        kernels(layer).forward(layer, pointer(y));
      },
      without_gil);
  module.def(
      "backward",
      [](const LayerArgs& args, const StridedArgs& grad_y, uintptr_t grad_x,
         const GradientArgs& gradients, int order, const StridedArgs& factors) {
        const Layer layer = unpack(args, order, factors);
        if (grad_x) kernels(layer).input_gradient(layer, unpack(grad_y), pointer(grad_x));
        if (gradients == GradientArgs{}) return;
        kernels(layer).parameter_gradients(layer, unpack(grad_y), unpack(gradients));
      },
      without_gil);
  module.def(
      "convolve",
      [](const ConvolutionArgs& args) {
        const cpu::Convolution convolution = unpack(args);
        kernels(convolution.layer).convolve(convolution);
      },
      without_gil);
  module.def(
      "convolve_backward",
      [](const ConvolutionArgs& args, const GradientArgs& gradients) {
        const cpu::Convolution convolution = unpack(args);
        const cpu::Kernels chosen_kernels = kernels(convolution.layer);
        if (convolution.grad_x.data) chosen_kernels.convolution_input_gradient(convolution);
        if (gradients == GradientArgs{}) return;
        chosen_kernels.convolution_parameter_gradients(convolution, unpack(gradients));
      },
      without_gil);
}

}  // namespace kanext
