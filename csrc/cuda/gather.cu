// The algorithm that reads only the non-zero terms' coefficients, straight from the parameters.
//
// In the forward pass and the input gradient the lanes of a warp are rows. They read the same edge,
// whose coefficients lie in one or two cache lines, each at its own window. S is the parameters'
// type. Only the kernels with kIsHigherOrder read the problem's `order` and `factors`.

#include "window.cuh"

namespace kanext::cuda::gather {
namespace {

constexpr int kOutputs = 8;  // for each thread of the forward pass

// An item is one row and a few outputs. 2^split_bits threads of a block share an item's inputs, so
// that a small call fills the GPU in one launch.
template <class S, bool kIsHigherOrder, class C = Accumulator<S>>
__global__ void __launch_bounds__(kThreads, sizeof(C) == 8 ? 1 : 2)
    forward_kernel(const __grid_constant__ Problem all_groups, int split_bits) {
  const Problem problem = all_groups.select_group(blockIdx.y);
  const int order = kIsHigherOrder ? problem.order : 0;
  const int block_items = kThreads >> split_bits, split = threadIdx.x / block_items;
  const int64_t item = int64_t{blockIdx.x} * block_items + threadIdx.x % block_items;
  const int64_t row = item % problem.rows;
  const int first_output = item / problem.rows * kOutputs;
  // Outputs past the end repeat the last one. Without a branch, all the loads go out together.
  const int last = min(kOutputs, problem.outputs - first_output) - 1;
  const int64_t output_stride = int64_t{problem.inputs} * problem.size;
  const int64_t row_offset = problem.x.rows.get_offset(row);

  C totals[kOutputs] = {};
  for (int input = split; last >= 0 && input < problem.inputs; input += 1 << split_bits) {
    const C x = problem.x.read<C>(row_offset + problem.x.columns.get_offset(input));
    const int64_t first_edge = int64_t{first_output} * problem.inputs + input;
    C curves[kOutputs] = {};
    for (int index = 0; index < count_windows(problem); ++index) {
      const Window<C> window = evaluate_window(problem, input, x, order, index);
      KANEXT_UNROLL
      for (int n = 0; n < kOutputs; ++n) {
        const int64_t first =
            first_edge * problem.size + min(n, last) * output_stride + window.first;
        KANEXT_UNROLL
        for (int j = 0; j < kWindow; ++j) {
          if (window.has(j)) curves[n] += window.values[j] * read<S>(problem.weight, first + j);
        }
      }
    }
    const C activation = problem.base ? evaluate_silu(x, order) : 0;
    const C factor = kIsHigherOrder ? get_factor<C>(problem, row, input) : 1;
    KANEXT_UNROLL
    for (int n = 0; n < kOutputs; ++n) {
      const int64_t edge = first_edge + int64_t{min(n, last)} * problem.inputs;
      if (problem.scaler) curves[n] *= read<S>(problem.scaler, edge);
      if (problem.base) curves[n] += activation * read<S>(problem.base, edge);
      totals[n] += factor * curves[n];
    }
  }
  C* const sums = get_shared_memory<C>() + threadIdx.x;  // [output][thread]
  KANEXT_ROLLED
  for (int half = kThreads / 2; half >= block_items; half /= 2) {
    if (int(threadIdx.x) >= half && int(threadIdx.x) < 2 * half) {
      KANEXT_UNROLL
      for (int n = 0; n < kOutputs; ++n) sums[n * kThreads] = totals[n];
    }
    __syncthreads();
    if (int(threadIdx.x) < half) {
      KANEXT_UNROLL
      for (int n = 0; n < kOutputs; ++n) totals[n] += sums[n * kThreads + half];
    }
  }
  if (split > 0) return;
  const int64_t y_offset = problem.y.rows.get_offset(row);
  KANEXT_UNROLL
  for (int n = 0; n < kOutputs; ++n) {
    const int output = first_output + n;
    if (n > last) break;
    problem.y.write(y_offset + output * problem.y.columns.stride,
                    problem.bias ? totals[n] + read<S>(problem.bias, output) : totals[n]);
  }
}

constexpr int kStagedValues = 2048;

// A thread sums all the outputs, for one row and one input. A block has 2^row_bits rows, and
// transposes grad_y through shared memory.
template <class S, bool kIsHigherOrder, class C = Accumulator<S>>
__global__ void __launch_bounds__(kThreads, 2)
    input_gradient_kernel(const __grid_constant__ Problem all_groups, int row_bits) {
  const Problem problem = all_groups.select_group(blockIdx.y);
  const int derivative = kIsHigherOrder ? problem.order + 1 : 1;
  C* const staged = get_shared_memory<C>();                      // [output][row]
  const int block_rows = 1 << row_bits, pitch = block_rows + 1;  // odd, to spread over the banks
  const int block_inputs = kThreads >> row_bits, staged_outputs = kStagedValues >> row_bits;
  const unsigned tiles = (problem.inputs + block_inputs - 1) / block_inputs;
  const int local_row = threadIdx.x % block_rows, local_input = threadIdx.x >> row_bits;
  const int64_t row = (int64_t{blockIdx.x / tiles} << row_bits) + local_row;
  const int input = blockIdx.x % tiles * block_inputs + local_input;
  const bool is_active = row < problem.rows && input < problem.inputs;
  const C x = is_active ? problem.x.read<C>(problem.x.get_offset(row, input)) : 0;
  // Each row of grad_y is staged by `block_inputs` neighbouring threads.
  const int staged_row = threadIdx.x / block_inputs;
  const int64_t y_offset =
      problem.y.rows.get_offset(minimum(row - local_row + staged_row, problem.rows - 1));

  C total = 0, base_sum = 0;
  for (int index = 0; index < count_windows(problem); ++index) {
    const Window<C> window =
        is_active ? evaluate_window(problem, input, x, derivative, index) : Window<C>{};
    for (int first = 0; first < problem.outputs; first += staged_outputs) {
      const int output_count = min(staged_outputs, problem.outputs - first);
      __syncthreads();
      dispatch_storage<C>(problem.y.dtype, [&](auto type) {
        for (int n = threadIdx.x % block_inputs; n < output_count; n += block_inputs) {
          staged[n * pitch + staged_row] = read<decltype(type)>(
              problem.y.data, y_offset + problem.y.columns.get_offset(first + n));
        }
      });
      __syncthreads();
      if (!is_active) continue;
      C sums[kWindow] = {};
      int64_t edge = int64_t{first} * problem.inputs + input;
      for (int n = 0; n < output_count; ++n, edge += problem.inputs) {
        C gradient = staged[n * pitch + local_row];
        if (problem.base && index == 0) base_sum += gradient * read<S>(problem.base, edge);
        if (problem.scaler) gradient *= read<S>(problem.scaler, edge);
        KANEXT_UNROLL
        for (int j = 0; j < kWindow; ++j) {
          if (!window.has(j)) continue;
          sums[j] += gradient * read<S>(problem.weight, edge * problem.size + window.first + j);
        }
      }
      KANEXT_UNROLL
      for (int j = 0; j < kWindow; ++j) total += window.values[j] * sums[j];
    }
  }
  if (!is_active) return;
  if (problem.base) total += base_sum * evaluate_silu(x, derivative);
  if (kIsHigherOrder) total *= get_factor<C>(problem, row, input);
  problem.grad_x.write(problem.grad_x.get_offset(row, input), total);
}

template <class C>
struct Sample {
  Window<C> window;
  C activation;
  int64_t y_offset;
};

// The shape of a block of the parameters' gradients. Each thread has a sum for every term of one
// edge in shared memory. With fewer outputs than threads, several threads share an edge's rows.
struct Block {
  Block(const Gpu& gpu, Dtype dtype, int size, int64_t output_count) {
    dispatch_dtype(dtype, [&](auto type) {
      using C = Accumulator<decltype(type)>;
      for (int count = kWarp; count <= 4 * kWarp; count *= 2) {
        const int64_t bytes =
            count * sizeof(Sample<C>) + int64_t{size + 1} * (count + 1) * sizeof(C);
        if (bytes <= gpu.shared_bytes) thread_count = count, shared_bytes = bytes;
      }
    });
    while (outputs < minimum(thread_count, output_count)) outputs *= 2;
  }

  int thread_count = 0;  // 0 if the grid is too fine
  int outputs = 1;       // a power of two, at most thread_count
  int shared_bytes = 0;
};

constexpr int kRowsInFlight = 4;  // loads of grad_y that a thread starts before it needs one

// A block sums one split of the rows in `run`, for one input and some outputs. No two threads touch
// one sum, so there are no atomics, and the order of additions is fixed.
template <class S, bool kIsHigherOrder, class C = Accumulator<S>>
__global__ void parameter_gradients_kernel(const __grid_constant__ Problem all_groups, Range run,
                                           int block_outputs, int split_count, C* partials) {
  const Problem problem = all_groups.select_group(blockIdx.y);
  const int order = kIsHigherOrder ? problem.order : 0, terms = problem.size + 1;
  const int threads = blockDim.x, pitch = threads + 1, sharers = threads / block_outputs;
  Sample<C>* const samples = get_shared_memory<Sample<C>>();
  C* const sums = get_shared_memory<C>(threads * sizeof(Sample<C>));  // [term][thread]
  C* const thread_sums = sums + threadIdx.x;
  const int tiles = (problem.outputs + block_outputs - 1) / block_outputs;
  const int input = blockIdx.x % problem.inputs;
  const int first_output = blockIdx.x / problem.inputs % tiles * block_outputs;
  const int output = first_output + threadIdx.x % block_outputs;
  const int64_t output_offset = problem.y.columns.get_offset(output);
  const int split = blockIdx.x / problem.inputs / tiles;
  const Range rows = get_split(run.end - run.begin, split_count, split, threads);

  for (int term = 0; term < problem.size; ++term) thread_sums[term * pitch] = 0;
  C base_sum = 0;
  for (int64_t first = rows.begin; first < rows.end; first += threads) {
    const int count = minimum(threads, rows.end - first);
    for (int index = 0; index < count_windows(problem); ++index) {
      __syncthreads();
      if (int(threadIdx.x) < count) {
        const int64_t row = run.begin + first + threadIdx.x;
        const C x = problem.x.read<C>(problem.x.get_offset(row, input));
        // Without a base weight, the activation only carries NaN to `reduce_gradients`.
        Sample<C> sample = {evaluate_window(problem, input, x, order, index),
                            index == 0 && (problem.base || x != x) ? evaluate_silu(x, order) : 0,
                            problem.y.rows.get_offset(row)};
        if constexpr (kIsHigherOrder) {
          const C factor = get_factor<C>(problem, row, input);
          sample.activation *= factor;
          KANEXT_UNROLL
          for (int j = 0; j < kWindow; ++j) sample.window.values[j] *= factor;
        }
        samples[threadIdx.x] = sample;
      }
      __syncthreads();
      if (output >= problem.outputs) continue;
      for (int top = threadIdx.x / block_outputs; top < count; top += kRowsInFlight * sharers) {
        C gradients[kRowsInFlight];
        dispatch_storage<C>(problem.y.dtype, [&](auto type) {
          KANEXT_UNROLL
          for (int n = 0; n < kRowsInFlight; ++n) {
            const int64_t offset = samples[min(top + n * sharers, count - 1)].y_offset;
            gradients[n] = read<decltype(type)>(problem.y.data, offset + output_offset);
          }
        });
        KANEXT_UNROLL
        for (int n = 0; n < kRowsInFlight; ++n) {
          if (top + n * sharers >= count) break;
          const Sample<C> sample = samples[top + n * sharers];
          base_sum += gradients[n] * sample.activation;
          KANEXT_UNROLL
          for (int j = 0; j < kWindow; ++j) {
            if (!sample.window.has(j)) continue;
            thread_sums[(sample.window.first + j) * pitch] +=
                gradients[n] * sample.window.values[j];
          }
        }
      }
    }
  }
  thread_sums[problem.size * pitch] = base_sum;
  __syncthreads();

  const int64_t width = int64_t{problem.inputs} * terms;
  partials +=
      ((int64_t{blockIdx.y} * split_count + split) * problem.outputs + first_output) * width +
      input * terms;
  const int output_count = min(block_outputs, problem.outputs - first_output);
  for (int n = threadIdx.x; n < output_count * terms; n += threads) {
    const int local_output = n / terms, term = n % terms;
    C sum = 0;
    for (int thread = local_output; thread < threads; thread += block_outputs) {
      sum += sums[term * pitch + thread];
    }
    C& target = partials[local_output * width + term];
    target = run.begin > 0 ? target + sum : sum;
  }
}

template <class S, bool kIsHigherOrder, class C = Accumulator<S>>
void launch_pass(Context& context, const Problem& problem, Pass pass) {
  const int groups = problem.group_count;
  if (pass == Pass::forward) {
    const int64_t items = problem.rows * ceil_div(problem.outputs, kOutputs);
    const int splits = context.choose_split_count(items * groups, 4 * kThreads,
                                                  std::min(problem.inputs, kThreads));
    int split_bits = 0;
    while (2 << split_bits <= splits) ++split_bits;
    const int shared_bytes = split_bits ? kOutputs * kThreads * sizeof(C) : 0;
    context.launch(forward_kernel<S, kIsHigherOrder>,
                   {ceil_div(items << split_bits, kThreads), shared_bytes, groups}, problem,
                   split_bits);
  } else if (pass == Pass::input_gradient) {
    int row_bits = 5;
    while (kThreads >> (row_bits + 1) >= problem.inputs) ++row_bits;
    const int64_t blocks =
        ceil_div(problem.rows, 1 << row_bits) * ceil_div(problem.inputs, kThreads >> row_bits);
    const int shared_bytes = (kStagedValues + (kStagedValues >> row_bits)) * sizeof(C);
    context.launch(input_gradient_kernel<S, kIsHigherOrder>, {blocks, shared_bytes, groups},
                   problem, row_bits);
  } else {
    const Block block(context.gpu, problem.parameter_dtype, problem.size, problem.outputs);
    const int64_t blocks = problem.inputs * ceil_div(problem.outputs, block.outputs);
    const int splits =
        context.choose_split_count(blocks * groups, 8, ceil_div(problem.rows, block.thread_count));
    const int terms = problem.size + 1;
    const GradientLayout layout = {problem.size, terms, 0, int64_t{problem.inputs} * terms};
    C* const partials = static_cast<C*>(
        context.allocate(layout.width * problem.outputs * splits * groups * sizeof(C)));
    // One float that summed all the rows of a large batch would lose digits.
    const int64_t run_rows = int64_t{4096} * splits;
    for (int64_t first = 0; first < problem.rows; first += run_rows) {
      context.launch(parameter_gradients_kernel<S, kIsHigherOrder>,
                     {blocks * splits, block.shared_bytes, groups, block.thread_count}, problem,
                     Range{first, minimum(first + run_rows, problem.rows)}, block.outputs, splits,
                     partials);
    }
    reduce_gradients(context, problem, partials, splits, layout);
  }
}

}  // namespace

bool is_supported(const Gpu& gpu, const Operation& operation, Pass pass) {
  const Dtype dtype = operation.parameter_dtype;
  if ((operation.order || operation.factors.data) && get_item_size(dtype) < 4) return false;
  return pass != Pass::parameter_gradients || Block(gpu, dtype, operation.size, 1).thread_count > 0;
}

void run_pass(Context& context, const Problem& problem, Pass pass) {
  dispatch_dtype(problem.parameter_dtype, [&](auto type) {
    using S = decltype(type);
    if constexpr (sizeof(S) >= 4) {
      if (problem.order || problem.factors.data)
        return launch_pass<S, true>(context, problem, pass);
    }
    launch_pass<S, false>(context, problem, pass);
  });
}

}  // namespace kanext::cuda::gather
