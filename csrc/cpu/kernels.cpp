// Shares each op out among threads. Compiled once per instruction set.
//
// The split depends only on the shapes and the thread count, and sums that cross it are added in a
// fixed order, so repeated runs give the same bits. No dimension is empty here.

#include "direct.h"
#include "gather.h"
#include "narrow.h"
#include "pixels.h"
#include "scatter.h"

namespace kanext::cpu::KANEXT_ISA {
namespace {

template <class T>
int threads_for(const Layer& layer, int64_t groups) {
  const double per_row = Terms(layer, layer.base).count, packing = 4.0 * layer.size;
  const double vectors = ceil_div(layer.outputs, kLanes<T>) + 2;  // 2 for the basis itself
  return KANEXT_ISA::threads_for(vectors * groups * layer.inputs *
                                 (per_row * layer.rows + packing));
}

// The pieces to cut a dimension into: at least `needed`, and with `others` pieces of the other
// dimensions a multiple of the thread count, unless those are plenty.
int64_t balanced(int64_t needed, int64_t others, int threads) {
  int64_t unit = 1;
  while (others < 8 * threads && unit * others % threads != 0) ++unit;
  return round_up(needed, unit);
}

template <class T, class Pointer>
Pointer* skip(Pointer* pointer, int64_t elements) {
  return pointer ? const_cast<T*>(static_cast<const T*>(pointer)) + elements : nullptr;
}

// The layers of a convolution's groups lie one after the other; a linear layer is one group.
template <class T>
Layer of_group(Layer layer, int64_t group) {
  const int64_t edges = group * layer.outputs * layer.inputs;
  layer.grid = skip<T>(layer.grid, group * layer.inputs * layer.grid_stride);
  layer.weight = skip<T>(layer.weight, edges * layer.size);
  layer.scaler = skip<T>(layer.scaler, edges);
  layer.base = skip<T>(layer.base, edges);
  return layer;
}

template <class T>
Split output_blocks(Range outputs) {
  return Split::at_most(outputs, kBlockVectors * kLanes<T>, kLanes<T>);
}

// Few rows are not split, because each piece would pack all the weights again: the inputs are.
template <class T>
struct GatherPlan {
  // The work is already cut into `others` pieces.
  GatherPlan(const Layer& layer, int threads, int64_t others)
      : blocks(ceil_div(layer.rows, kBlockRows)),
        inputs({0, layer.inputs},
               max(1, min(threads / (blocks * others), layer.inputs / kLanes<T>)), kLanes<T>),
        rows({0, layer.rows}, balanced(blocks, inputs.count * others, threads), kLanes<T>) {}

  const int64_t blocks;
  const Split inputs, rows;
};

// The inputs of each task of direct.h.
template <class T>
Split direct_parts(const Layer& layer) {
  const int64_t quads = ceil_div(Terms(layer, false).count, 4);
  const double edges = double(layer.inputs) * (layer.outputs + 64);  // 64 for the basis itself
  return Split({0, layer.inputs}, KANEXT_ISA::threads_for(edges * quads * (layer.rows + 1)),
               kLanes<T>);
}

template <class T>
void direct_forward(const Layer& layer, T* y) {
  const Split inputs = direct_parts<T>(layer);
  const int64_t size = layer.rows * layer.outputs;
  T* const partials = scratch<T>(Use::partials, (inputs.count - 1) * size);
  parallel(inputs.count, inputs.count, [&](int64_t part) {
    Direct<T>(layer, inputs[part]).forward(part == 0 ? y : partials + (part - 1) * size);
  });
  add_partials(y, partials, size, inputs.count - 1, size);
}

template <class T>
void forward(const Layer& layer, void* output) {
  T* const y = static_cast<T*>(output);
  if (Direct<T>::suits(layer, false)) return direct_forward(layer, y);
  const int threads = threads_for<T>(layer, 1);
  const Split outputs = output_blocks<T>({0, layer.outputs});
  const GatherPlan<T> plan(layer, threads, outputs.count);
  const int64_t size = layer.rows * layer.outputs;
  T* const partials = scratch<T>(Use::partials, (plan.inputs.count - 1) * size);
  const int64_t blocks = plan.rows.count * outputs.count;
  parallel(blocks * plan.inputs.count, threads, [&](int64_t task) {
    const int64_t part = task / blocks, block = task % blocks;
    const Matrices<T> tensors(layer.x, {}, part == 0 ? y : partials + (part - 1) * size,
                              layer.outputs);
    Gather<T>(layer, tensors, plan.rows[block % plan.rows.count], plan.inputs[part],
              outputs[block / plan.rows.count], /*wide=*/false)
        .forward();
  });
  add_partials(y, partials, size, plan.inputs.count - 1, size);
}

// rows_of(group) gives the `Rows` of a group.
template <class T, class RowsOf>
void input_gradient(const Layer& layer, int64_t groups, const RowsOf& rows_of) {
  const int threads = threads_for<T>(layer, groups);
  const Split outputs = output_blocks<T>({0, layer.outputs});
  const GatherPlan<T> plan(layer, threads, groups);
  const int64_t blocks = plan.rows.count * plan.inputs.count;
  parallel(groups * blocks, threads, [&](int64_t task) {
    const int64_t group = task / blocks, block = task % blocks;
    const Layer own = of_group<T>(layer, group);
    const auto tensors = rows_of(group);
    for (int64_t n = 0; n < outputs.count; ++n) {
      Gather<T>(own, tensors, plan.rows[block % plan.rows.count],
                plan.inputs[block / plan.rows.count], outputs[n], /*wide=*/true)
          .input_gradient(n > 0);
    }
  });
}

// Calls run(the group's layer, group, part, block, its gradients) for each of these, and adds up
// the gradients of the parts.
template <class T, class Run>
void sum_parts(const Layer& layer, int64_t groups, int64_t parts, int64_t blocks, int threads,
               const Gradients& gradients, const Run& run) {
  const int64_t group_edges = layer.outputs * layer.inputs, edges = groups * group_edges;
  const int64_t stride = edges * (layer.size + 2);
  T* const partials = scratch<T>(Use::partials, (parts - 1) * stride);
  auto gradients_of = [&](int64_t part) -> Gradients {
    if (part == 0) return gradients;
    T* const own = partials + (part - 1) * stride;
    return {gradients.weight ? own + 2 * edges : nullptr, gradients.scaler ? own + edges : nullptr,
            gradients.base ? own : nullptr};
  };
  parallel(blocks * groups * parts, threads, [&](int64_t task) {
    const int64_t part = task / blocks / groups, group = task / blocks % groups;
    const Gradients all = gradients_of(part);
    const int64_t first = group * group_edges;
    run(of_group<T>(layer, group), group, part, task % blocks,
        Gradients{skip<T>(all.weight, first * layer.size), skip<T>(all.scaler, first),
                  skip<T>(all.base, first)});
  });
  if (parts == 1) return;
  auto add = [&](void* Gradients::* which, int64_t size) {
    if (!(gradients.*which)) return;
    add_partials(static_cast<T*>(gradients.*which), static_cast<T*>(gradients_of(1).*which), size,
                 parts - 1, stride);
  };
  add(&Gradients::weight, edges * layer.size);
  add(&Gradients::scaler, edges);
  add(&Gradients::base, edges);
}

// Tasks own their edges. Only a layer with too few of them to go round is split by rows as well.
template <class T, class RowsOf>
void parameter_gradients(const Layer& layer, int64_t groups, const RowsOf& rows_of,
                         const Gradients& gradients) {
  constexpr int L = kLanes<T>;
  const int threads = threads_for<T>(layer, groups);
  const Split outputs = Split::at_most({0, layer.outputs}, kScatterOutputBytes / sizeof(T), L);
  const int64_t input_bytes = (layer.size + 1) * outputs.step * sizeof(T);
  const int64_t panel = max(1, min(kScatterInputs, kScatterBytes / input_bytes));
  const int64_t panels = ceil_div(layer.inputs, panel), others = groups * outputs.count;
  const int64_t parts = max(1, min(threads / (panels * others), layer.rows / 64));
  const Split rows({0, layer.rows}, parts, L);
  const Split inputs({0, layer.inputs}, balanced(panels, others * rows.count, threads));

  sum_parts<T>(
      layer, groups, rows.count, inputs.count * outputs.count, threads, gradients,
      [&](const Layer& own, int64_t group, int64_t part, int64_t block, const Gradients& targets) {
        const auto tensors = rows_of(group);
        Scatter<T>(own, tensors, rows[part], inputs[block % inputs.count],
                   outputs[block / inputs.count])
            .run(targets);
      });
}

// Writes all the functions of each input: (rows, inputs, size).
template <class T>
void expand(const Basis& basis, int derivative, void* output) {
  const Terms terms(basis, false);
  const Split rows = Split::at_most({0, basis.rows}, kBlockRows, kLanes<T>);
  const Split inputs = Split::at_most({0, basis.inputs}, max(1, 128 / terms.count));
  const int threads = KANEXT_ISA::threads_for(double(basis.rows) * basis.inputs * basis.size);
  parallel(rows.count * inputs.count, threads, [&](int64_t task) {
    const Range block = rows[task / inputs.count], panel = inputs[task % inputs.count];
    const int size = basis.size;
    const Matrices<T> x(basis.x);
    Values<T> values(basis, x, terms, panel.size);
    values.evaluate(block, panel, derivative);
    for (int64_t row = 0; row < block.size; ++row) {
      T* out = static_cast<T*>(output) + ((block.begin + row) * basis.inputs + panel.begin) * size;
      if (terms.window) std::memset(out, 0, panel.size * size * sizeof(T));
      for (int64_t input = 0; input < panel.size; ++input, out += size) {
        const T* live = values.of(input) + row;
        const int first = terms.window ? values.cells(input)[row] - basis.degree : 0;
        if (*live != *live) {
          for (int j = 0; j < size; ++j) out[j] = *live;  // NaN belongs to no cell
          continue;
        }
        for (int64_t j = max(first, 0); j < min(first + terms.count, size); ++j) {
          out[j] = live[(j - first) * kValuePitch];
        }
      }
    }
  });
}

template <class T>
void linear_input_gradient(const Layer& layer, const Strided& grad_y, void* grad_x) {
  if (Direct<T>::suits(layer, false)) {
    const Split inputs = direct_parts<T>(layer);
    return parallel(inputs.count, inputs.count, [&](int64_t part) {
      Direct<T>(layer, inputs[part]).input_gradient(grad_y, static_cast<T*>(grad_x));
    });
  }
  input_gradient<T>(layer, 1, [&](int64_t) {
    return Matrices<T>(layer.x, grad_y, static_cast<T*>(grad_x), layer.inputs);
  });
}

template <class T>
void linear_parameter_gradients(const Layer& layer, const Strided& grad_y,
                                const Gradients& gradients) {
  if (Direct<T>::suits(layer, true)) {
    const Split inputs = direct_parts<T>(layer);
    return parallel(inputs.count, inputs.count, [&](int64_t part) {
      Direct<T>(layer, inputs[part]).parameter_gradients(grad_y, gradients);
    });
  }
  parameter_gradients<T>(
      layer, 1, [&](int64_t) { return Matrices<T>(layer.x, grad_y); }, gradients);
}

template <class T>
Layer on_pixels(const Convolution& convolution) {
  Layer layer = convolution.layer;
  layer.rows = Pixels<T>(convolution, 0).count();
  return layer;
}

// Calls pass(narrow, gradients) on each group's share of the pixels, if narrow.h suits the layer.
template <class T, class Pass>
bool run_narrow(const Convolution& whole, const Gradients& gradients, const Pass& pass) {
  const Layer layer = on_pixels<T>(whole);
  if (!Narrow<T>::suits(whole, layer.rows)) return false;
  const int threads = threads_for<T>(layer, whole.groups);
  const Split rows({0, Padded<T>(whole, 0).count()}, balanced(1, whole.groups, threads), kLanes<T>);
  sum_parts<T>(
      layer, whole.groups, rows.count, 1, threads, gradients,
      [&](const Layer& own, int64_t group, int64_t part, int64_t, const Gradients& targets) {
        pass(Narrow<T>(whole, own, group, rows[part]), targets);
      });
  return true;
}

template <class T>
void clear(T* values, int64_t count) {
  const int threads = KANEXT_ISA::threads_for(double(count) / kLanes<T>);
  const Split pieces({0, count}, threads, kLanes<T>);
  parallel(pieces.count, threads, [&](int64_t n) {
    std::memset(values + pieces[n].begin, 0, pieces[n].size * sizeof(T));
  });
}

// Tasks own their part of y: a group, some images and some channels. Only if those are too few are
// images cut into bands, which evaluate the pixels along their borders twice.
template <class T>
void convolve(const Convolution& whole) {
  constexpr int64_t kTaskRows = 16 * kBlockRows, kLeastColumns = 64;
  if (run_narrow<T>(whole, {}, [](Narrow<T>&& narrow, auto) { narrow.forward(); })) return;
  const Layer layer = on_pixels<T>(whole);
  const int threads = threads_for<T>(layer, whole.groups);
  const int64_t taps = taps_of(whole);
  if (!whole.adds) {
    const int64_t plane = whole.axes[0].outputs * whole.axes[1].outputs * whole.axes[2].outputs;
    clear(static_cast<T*>(whole.y.data),
          whole.images * whole.groups * layer.outputs / taps * plane);
  }
  const int64_t spare =
      threads / (whole.groups * min(whole.images, ceil_div(layer.rows, kBlockRows)));
  const Split channels({0, layer.outputs / taps},
                       max(ceil_div(layer.outputs, kBlockVectors * kLanes<T>),
                           min(spare, layer.outputs / kLeastColumns)));
  const int64_t others = whole.groups * channels.count;
  const Split images({0, whole.images}, balanced(ceil_div(layer.rows, kTaskRows), others, threads));
  int longest = 0;
  for (int n = 1; n < kAxes; ++n)
    longest = whole.axes[n].outputs > whole.axes[longest].outputs ? n : longest;
  const Split bands({0, whole.axes[longest].outputs}, max(1, threads / (others * images.count)));

  parallel(others * images.count * bands.count, threads, [&](int64_t task) {
    const Range band = bands[task % bands.count], batch = images[task / bands.count % images.count];
    const int64_t other = task / bands.count / images.count, group = other / channels.count;
    Convolution part = whole;
    part.images = batch.size;
    part.axes[longest].outputs = band.size;
    part.axes[longest].shift += band.begin;
    advance<T>(part.x, batch.begin * part.x.image);
    advance<T>(part.y, batch.begin * part.y.image + band.begin * part.y.axes[longest]);

    const Layer own = of_group<T>(layer, group);
    const Pixels<T> pixels(part, group);
    const Range owned = channels[other % channels.count];
    const Split outputs = output_blocks<T>({owned.begin * taps, owned.size * taps});
    const Split rows = Split::at_most({0, pixels.count()}, kBlockRows, kLanes<T>);
    for (int64_t block = 0; block < rows.count * outputs.count; ++block) {
      Gather<T>(own, pixels, rows[block / outputs.count], {0, layer.inputs},
                outputs[block % outputs.count], /*wide=*/false)
          .forward();
    }
  });
}

template <class T>
void convolution_input_gradient(const Convolution& whole) {
  if (run_narrow<T>(whole, {}, [](Narrow<T>&& narrow, auto) { narrow.input_gradient(); })) return;
  input_gradient<T>(on_pixels<T>(whole), whole.groups,
                    [&](int64_t group) { return Pixels<T>(whole, group); });
}

template <class T>
void convolution_parameter_gradients(const Convolution& whole, const Gradients& gradients) {
  auto pass = [](Narrow<T>&& narrow, const Gradients& own) { narrow.parameter_gradients(own); };
  if (run_narrow<T>(whole, gradients, pass)) return;
  parameter_gradients<T>(
      on_pixels<T>(whole), whole.groups, [&](int64_t group) { return Pixels<T>(whole, group); },
      gradients);
}

template <class T>
constexpr Kernels kKernels = {expand<T>,
                              forward<T>,
                              linear_input_gradient<T>,
                              linear_parameter_gradients<T>,
                              convolve<T>,
                              convolution_input_gradient<T>,
                              convolution_parameter_gradients<T>};

}  // namespace

extern const Kernels kernels[] = {kKernels<float>, kKernels<double>};

}  // namespace kanext::cpu::KANEXT_ISA
