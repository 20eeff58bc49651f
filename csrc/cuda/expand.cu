// The expanded basis, for users and for products by cuBLAS and cuDNN, with weights packed to match.

#include "window.cuh"

namespace kanext::cuda {
namespace {

constexpr int kStagedBytes = 32 * 1024;
constexpr int kAlignedElements = 8;  // so many elements are a multiple of 16 bytes in any dtype
constexpr int kPackedOutputs = 8;    // for each thread, to repay working out its column

KANEXT_HOST_DEVICE int count_terms(const Problem& problem) { return problem.size + !!problem.base; }

// A thread writes the terms of one x, and a block those of `elements`. They go through shared
// memory, which turns scattered writes into whole lines, unless they are too many to fit.
template <class S, bool kIsStaged>
__global__ void __launch_bounds__(kThreads, 2)
    expand_kernel(const __grid_constant__ Problem problem, int padded_inputs, int elements,
                  S* values) {
  using C = Accumulator<S>;
  const int64_t first = int64_t{blockIdx.x} * elements;
  const int count = minimum(elements, problem.rows * padded_inputs - first);
  const int term_count = count_terms(problem), size = count * term_count;
  constexpr int kPerVector = kVectorBytes / sizeof(S);
  S* const target = values + first * term_count;
  S* const tile = kIsStaged ? get_shared_memory<S>() : target;
  if constexpr (kIsStaged) {
    for (int n = threadIdx.x; n * kPerVector < size; n += kThreads)
      get_shared_memory<uint4>()[n] = {};
  } else {
    for (int n = threadIdx.x; n < size; n += kThreads) tile[n] = S(0.0f);
  }
  __syncthreads();

  const int64_t row = (first + threadIdx.x) / padded_inputs;
  const int input = (first + threadIdx.x) % padded_inputs;
  if (int(threadIdx.x) < count && input < problem.inputs) {
    S* const terms = tile + threadIdx.x * term_count;
    const C x = problem.x.read<C>(problem.x.get_offset(row, input));
    const C factor = get_factor<C>(problem, row, input);
    if (x == x) {
      for_each_term(problem, input, x, problem.order,
                    [&](int term, C value) { terms[term] = S(value * factor); });
    } else {
      for (int term = 0; term < term_count; ++term) terms[term] = S(x);  // NaN is in no cell
    }
  }
  if constexpr (kIsStaged) {
    __syncthreads();
    for (int n = threadIdx.x; n < size / kPerVector; n += kThreads) {
      reinterpret_cast<uint4*>(target)[n] = reinterpret_cast<const uint4*>(tile)[n];
    }
    const int rest = size / kPerVector * kPerVector + threadIdx.x;
    if (rest < size) target[rest] = tile[rest];
  }
}

template <class C>
__global__ void __launch_bounds__(kThreads, 2)
    contract_kernel(const __grid_constant__ Problem problem, int padded_inputs, const C* gradient,
                    void* grad_x) {
  const int64_t element = get_global_thread(), row = element / problem.inputs;
  const int input = element % problem.inputs;
  if (row >= problem.rows) return;
  const C* const terms = gradient + (row * padded_inputs + input) * count_terms(problem);
  const C x = problem.x.read<C>(problem.x.get_offset(row, input));
  write(grad_x, problem.x.dtype, element,
        apply_chain_rule(problem, input, x, terms) * get_factor<C>(problem, row, input));
}

template <class S, class C = Accumulator<S>>
__global__ void pack_kernel(const __grid_constant__ Problem problem, int width, S* packed) {
  const int64_t first_output = get_global_thread() / width * kPackedOutputs;
  const int column = get_global_thread() % width;
  const int input = column / count_terms(problem), term = column % count_terms(problem);
  // All loads come first: the compiler may not move one above a store.
  C values[kPackedOutputs] = {};
  dispatch_storage<C>(problem.parameter_dtype, [&](auto type) {
    using P = decltype(type);
    KANEXT_UNROLL
    for (int n = 0; n < kPackedOutputs && input < problem.inputs; ++n) {
      const int64_t edge = minimum(first_output + n, problem.outputs - 1) * problem.inputs + input;
      if (term == problem.size) {
        values[n] = read<P>(problem.base, edge);
      } else {
        values[n] = read<P>(problem.weight, edge * problem.size + term);
        if (problem.scaler) values[n] *= read<P>(problem.scaler, edge);
      }
    }
  });
  KANEXT_UNROLL
  for (int n = 0; n < kPackedOutputs; ++n) {
    if (first_output + n < problem.outputs)
      packed[(first_output + n) * width + column] = S(values[n]);
  }
}

// Calls body(context, problem, a value of the output type).
template <class Body>
void run_on_device(const Gpu& gpu, const Operation& operation, const Body& body) {
  const DeviceGuard guard(gpu.device);
  Context context = {gpu};
  Problem problem = make_problem(operation);
  dispatch_dtype(operation.output_dtype, [&](auto type) { body(context, problem, type); });
}

}  // namespace

void expand(const Gpu& gpu, const Operation& operation, int padded_inputs, void* values) {
  run_on_device(gpu, operation, [&](Context& context, const Problem& problem, auto type) {
    using S = decltype(type);
    const int64_t element_bytes = count_terms(problem) * sizeof(S);
    const int fitting = kStagedBytes / element_bytes / kAlignedElements * kAlignedElements;
    const int elements = fitting ? minimum(fitting, kThreads) : 1;
    context.launch(fitting ? expand_kernel<S, true> : expand_kernel<S, false>,
                   {ceil_div(problem.rows * padded_inputs, elements),
                    int(fitting ? elements * element_bytes : 0)},
                   problem, padded_inputs, elements, static_cast<S*>(values));
  });
}

void contract(const Gpu& gpu, const Operation& operation, int padded_inputs, const void* gradient,
              void* grad_x) {
  run_on_device(gpu, operation, [&](Context& context, const Problem& problem, auto type) {
    using C = Accumulator<decltype(type)>;
    context.launch(contract_kernel<C>, {ceil_div(problem.rows * problem.inputs, kThreads)}, problem,
                   padded_inputs, static_cast<const C*>(gradient), grad_x);
  });
}

void pack(const Gpu& gpu, const Operation& operation, int padded_inputs, void* packed) {
  run_on_device(gpu, operation, [&](Context& context, const Problem& problem, auto type) {
    using S = decltype(type);
    const int width = padded_inputs * count_terms(problem);
    context.launch(pack_kernel<S>,
                   {ceil_div(width * ceil_div(problem.outputs, kPackedOutputs), kThreads)}, problem,
                   width, static_cast<S*>(packed));
  });
}

void unpack(const Gpu& gpu, const Operation& operation, int padded_inputs, void* gradient,
            const Gradients& gradients) {
  run_on_device(gpu, operation, [&](Context& context, Problem& problem, auto) {
    problem.gradients = gradients;
    const int terms = count_terms(problem);
    reduce_gradients(context, problem, gradient, 1,
                     {problem.size, terms, 0, int64_t{padded_inputs} * terms});
  });
}

}  // namespace kanext::cuda
