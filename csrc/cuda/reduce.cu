// The second stage of every split sum. Splits are added in a fixed order.

#include "problem.cuh"

namespace kanext::cuda {
namespace {

// The (groups, splits, size) partial sums, of which 2^sharer_bits threads add one element's.
struct Partials {
  Partials(void* data, int64_t size, int split_count)
      : data(data), size(size), split_count(split_count) {
    while (sharer_bits < 5 && 8 << sharer_bits < split_count) ++sharer_bits;
  }

  template <class C>
  LaunchShape get_shape(int group_count) const {
    return {ceil_div(size, kThreads >> sharer_bits), kThreads * sizeof(C), group_count};
  }

  template <class C>
  KANEXT_INLINE C* get_group() const {
    return static_cast<C*>(data) + blockIdx.y * size * split_count;
  }

  // The whole block calls this, and one thread for each element calls use(element, sum).
  template <class C, class Use>
  KANEXT_INLINE void add(const Use& use) const {
    C* const sums = get_shared_memory<C>();
    const int elements = kThreads >> sharer_bits, sharer = threadIdx.x / elements;
    const int64_t element = int64_t{blockIdx.x} * elements + threadIdx.x % elements;
    C sum = 0;
    for (int split = sharer; element < size && split < split_count; split += 1 << sharer_bits) {
      sum += get_group<C>()[split * size + element];
    }
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (sharer != 0 || element >= size) return;
    for (int other = elements; other < kThreads; other += elements)
      sum += sums[threadIdx.x + other];
    use(element, sum);
  }

  void* data;
  int64_t size;
  int split_count, sharer_bits = 0;
};

// Sums are split only when there are few results, so `element` is far below 2^31.
__global__ void reduce_outputs_kernel(const __grid_constant__ Problem problem, Partials partials,
                                      Divisor pitch) {
  partials.add<float>([&](int element, float sum) {
    const int output = pitch.get_remainder(element);
    if (output >= problem.outputs) return;
    if (problem.bias) sum += read<float>(problem.bias, problem.parameter_dtype, output);
    problem.y.write(problem.y.get_offset(pitch.divide(element), output), sum);
  });
}

template <class C>
__global__ void sum_into_first_kernel(Partials partials) {
  partials.add<C>([&](int64_t element, C sum) { partials.get_group<C>()[element] = sum; });
}

constexpr int kEdgeLanes = 8, kBlockInputs = kThreads / kEdgeLanes;

// kEdgeLanes threads add the first `split_count` splits of one edge, and apply the product rule.
template <class S, class C = Accumulator<S>>
__global__ void reduce_gradients_kernel(const __grid_constant__ Problem all_groups,
                                        Partials partials, int split_count, GradientLayout layout,
                                        Divisor input_tiles, Divisor chunk_size) {
  const Problem problem = all_groups.select_group(blockIdx.y);
  const int output = input_tiles.divide(blockIdx.x), lane = threadIdx.x % kEdgeLanes;
  const int input = input_tiles.get_remainder(blockIdx.x) * kBlockInputs + threadIdx.x / kEdgeLanes;
  const int parameter_row = problem.get_parameter_row(output);
  const bool is_edge = parameter_row >= 0 && input < problem.inputs;
  const int64_t edge = int64_t{parameter_row} * problem.inputs + input;
  const Gradients& gradients = problem.gradients;

  C grad_scaler = 0;
  if (is_edge) {
    const C* const terms = partials.get_group<C>() + output * layout.width + input * layout.terms;
    auto add_splits = [&](int64_t index) {
      C sum = terms[index];
      for (int split = 1; split < split_count; ++split) sum += terms[split * partials.size + index];
      return sum;
    };
    const C scaler = problem.scaler ? read<S>(problem.scaler, edge) : 1;
    const C grad_base = layout.terms > layout.chunk_size ? add_splits(layout.chunk_size) : 0;
    for (int function = lane; function < problem.size; function += kEdgeLanes) {
      const int64_t index = edge * problem.size + function;
      const C weight = gradients.scaler ? read<S>(problem.weight, index) : 0;
      C sum = add_splits(chunk_size.divide(function) * layout.chunk_stride +
                         chunk_size.get_remainder(function));
      if (grad_base != grad_base) sum = grad_base;  // NaN is in no knot cell, but in SiLU's term
      grad_scaler += sum * weight;
      if (gradients.weight) static_cast<S*>(gradients.weight)[index] = S(sum * scaler);
    }
    if (gradients.base && lane == 0) static_cast<S*>(gradients.base)[edge] = S(grad_base);
  }
  if (!gradients.scaler) return;
  KANEXT_UNROLL
  for (int mask = 1; mask < kEdgeLanes; mask *= 2) {
    grad_scaler += __shfl_xor_sync(~0u, grad_scaler, mask);
  }
  if (is_edge && lane == 0) static_cast<S*>(gradients.scaler)[edge] = S(grad_scaler);
}

}  // namespace

void reduce_outputs(Context& context, const Problem& problem, float* data, int split_count,
                    int pitch) {
  const Partials partials(data, problem.rows * pitch, split_count);
  context.launch(reduce_outputs_kernel, partials.get_shape<float>(1), problem, partials,
                 Divisor(pitch));
}

void reduce_gradients(Context& context, const Problem& problem, void* data, int split_count,
                      const GradientLayout& layout) {
  const Partials partials(data, problem.outputs * layout.width, split_count);
  dispatch_dtype(problem.parameter_dtype, [&](auto type) {
    using S = decltype(type);
    using C = Accumulator<S>;
    if (split_count > 16) {  // too many for one thread to wait for
      context.launch(sum_into_first_kernel<C>, partials.get_shape<C>(problem.group_count),
                     partials);
      split_count = 1;
    }
    const int64_t input_tiles = ceil_div(problem.inputs, kBlockInputs);
    context.launch(reduce_gradients_kernel<S>,
                   {input_tiles * problem.outputs, 0, problem.group_count}, problem, partials,
                   split_count, layout, Divisor(input_tiles), Divisor(layout.chunk_size));
  });
}

}  // namespace kanext::cuda
