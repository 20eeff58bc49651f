// Runs the CPU kernels without Python, for emulated processors and sanitizers.
//
// Standard input holds cases: nine int64 (dtype, family, degree, rows, inputs, outputs, size,
// height, width), then x, grid, weight, scaler, base and grad_y. With a height, the rows are the
// pixels of images, and the layer is a padded 3×3 convolution. For each supported instruction set,
// standard output gets y, the four gradients and the expanded basis. The sets' names go to standard
// error.

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "../../csrc/cpu/runtime.h"

using namespace kanext;

template <class T>
std::vector<T> read(int64_t count) {
  std::vector<T> values(count);
  if (std::fread(values.data(), sizeof(T), count, stdin) != values.size())
    std::exit(!std::feof(stdin));
  return values;
}

template <class T>
void run(const std::vector<int64_t>& header) {
  const Family family = Family(header[1]);
  const int degree = header[2], size = header[6];
  const int points = family == Family::bspline ? size + degree + 1 : size;
  const int64_t rows = header[3], inputs = header[4], outputs = header[5];
  const int64_t height = header[7], width = header[8], taps = height ? 9 : 1,
                edges = inputs * outputs * taps;
  const auto x = read<T>(rows * inputs), grid = read<T>(inputs * points),
             weight = read<T>(edges * size), scaler = read<T>(edges), base = read<T>(edges),
             grad_y = read<T>(rows * outputs);
  const Basis basis = {Dtype(header[0]), rows,   inputs, {x.data(), inputs, 1},
                       family,           degree, 0,      grid.data(),
                       points,           points, size};
  const Layer layer = {basis, outputs * taps, weight.data(), scaler.data(), base.data()};

  for (auto* set = cpu::instruction_sets(); set->name; ++set) {
    if (!set->supported) continue;
    const cpu::Kernels& kernels = set->kernels[header[0]];
    auto y = grad_y, grad_x = x, grad_weight = weight, grad_scaler = scaler, grad_base = base;
    std::vector<T> values(x.size() * size);
    const Gradients gradients = {grad_weight.data(), grad_scaler.data(), grad_base.data()};
    if (height) {
      const int64_t plane = height * width;
      auto images = [=](const std::vector<T>& data, int64_t channels) {
        return cpu::Images{const_cast<T*>(data.data()), channels * plane, plane, {0, width, 1}};
      };
      cpu::Convolution convolution = {
          layer,
          rows / plane,
          /*groups=*/1,
          {{1, 1, 1, 1, 0}, {height, height, 3, 1, -1}, {width, width, 3, 1, -1}},
          /*zeros=*/true,
          /*adds=*/false,
          images(x, inputs),
          images(grad_x, inputs),
          images(y, outputs)};
      kernels.convolve(convolution);
      convolution.y = images(grad_y, outputs);
      kernels.convolution_input_gradient(convolution);
      kernels.convolution_parameter_gradients(convolution, gradients);
    } else {
      kernels.forward(layer, y.data());
      kernels.input_gradient(layer, {grad_y.data(), outputs, 1}, grad_x.data());
      kernels.parameter_gradients(layer, {grad_y.data(), outputs, 1}, gradients);
    }
    kernels.expand(basis, 0, values.data());
    for (auto* result : {&y, &grad_x, &grad_weight, &grad_scaler, &grad_base, &values}) {
      std::fwrite(result->data(), sizeof(T), result->size(), stdout);
    }
  }
}

// Work is split for three threads, and then done by this one.
int32_t parallel_for(int64_t begin, int64_t end, int64_t, void (*body)(int64_t, int64_t, void*),
                     void* context) {
  body(begin, end, context);
  return 0;
}

int32_t get_num_threads(uint32_t* count) {
  *count = 3;
  return 0;
}

int main() {
  cpu::use_torch_threads(uintptr_t(parallel_for), uintptr_t(get_num_threads));
  for (auto* set = cpu::instruction_sets(); set->name; ++set) {
    if (set->supported) std::fprintf(stderr, "%s ", set->name);
  }
  while (true) {
    const auto header = read<int64_t>(9);
    header[0] == 0 ? run<float>(header) : run<double>(header);
  }
}
