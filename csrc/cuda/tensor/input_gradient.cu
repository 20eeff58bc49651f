// grad_x = the chain rule applied to grad_y W, while that product is still in the accumulators.
//
// A tile has 144 columns, ordered so that each thread holds all 9 terms of a chunk of 4 inputs, for
// two rows. Operand A is grad_y, loaded straight from global memory in 16-byte vectors.

#include "chunk.cuh"
#include "pipeline.cuh"

namespace kanext::cuda::tensor {
namespace {

constexpr int kGroupInputs = 16, kColumns = kGroupInputs * kChunkTerms;

template <class M, int kPlaneCount_>
struct Config : M {
  static constexpr int kPlaneCount = kPlaneCount_;  // of each product
  static constexpr int kPerVector = 4 * M::kPerWord, kStageOutputs = kPlaneCount * kPerVector;
  static constexpr int kProductBytes = kPlaneCount * kColumns * kVectorBytes;
  static constexpr int kWeightBytes = M::kProductCount * kProductBytes;
  static constexpr int kStageBytes = kWeightBytes + kGroupInputs * sizeof(Segment);
  using Core = TensorCore<M::kIsHopper, kColumns>;
};

// A part has `group_count` groups of inputs, and each chunk of a group takes `stage_count` stages.
struct Options {
  int chunk_count, group_count, stage_count;
  bool has_vector_inputs, has_vector_results;
};

// A thread packs one column of one plane. Word w of the vector that a quad lane loads from grad_y
// goes to plane w of four.
template <class C>
__global__ void __launch_bounds__(2 * kColumns)
    pack_kernel(const __grid_constant__ Problem problem, Options options, unsigned char* stages) {
  const int stage = blockIdx.x / (C::kPlaneCount / 2);
  const int plane = blockIdx.x % (C::kPlaneCount / 2) * 2 + threadIdx.x / kColumns;
  const int chunk = stage / options.stage_count % options.chunk_count;
  const int group_input = threadIdx.x % kColumns / kChunkTerms, term = threadIdx.x % kChunkTerms;
  const int input = stage / options.stage_count / options.chunk_count * kGroupInputs + group_input;
  const int quad_lane = group_input / 4, slot = group_input % 4;
  const int first_output = stage % options.stage_count * C::kStageOutputs +
                           plane / 4 * 4 * C::kPerVector + plane % 4 * C::kPerWord;

  float values[C::kPerVector];
  dispatch_storage<float>(problem.parameter_dtype, [&](auto type) {
    KANEXT_UNROLL
    for (int n = 0; n < C::kPerVector; ++n) {
      const int output = first_output + n / C::kPerWord * C::kPerVector + n % C::kPerWord;
      const int64_t row = problem.get_parameter_row(output);
      values[n] = load_weight<decltype(type)>(problem, row >= 0 && input < problem.inputs,
                                              row * problem.inputs + input, chunk, term);
    }
  });
  Vector<float, 4> vectors[C::kProductCount];
  KANEXT_UNROLL
  for (int n = 0; n < 4; ++n) {
    C::template encode<false>(values + n * C::kPerWord, vectors[0].words[n],
                              vectors[C::kProductCount - 1].words[n]);
  }

  unsigned char* const target = stages + int64_t{stage} * C::kStageBytes;
  const int index = term < kChunkSize ? kChunkSize * slot + term : 4 * kChunkSize + slot;
  const int column = index / 2 * 8 + 2 * quad_lane + index % 2;
  KANEXT_UNROLL
  for (int n = 0; n < C::kProductCount; ++n) {
    reinterpret_cast<Vector<float, 4>*>(target)[(n * C::kPlaneCount + plane) * kColumns + column] =
        vectors[n];
  }
  if (plane == 0 && term == 0) {
    reinterpret_cast<Segment*>(target + C::kWeightBytes)[4 * slot + quad_lane] =
        Segment::make(problem, input, chunk);
  }
}

template <class C>
KANEXT_INLINE void store_results(const Problem& problem, const Options& options, int first_row,
                                 int input, const float (&results)[2][4]) {
  const View& grad_x = problem.grad_x;
  auto store_all = [&](auto type) {
    using S = decltype(type);
    KANEXT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + 8 * half;
      if (row >= problem.rows || input >= problem.inputs) continue;
      S* const target = static_cast<S*>(grad_x.data) + grad_x.rows.get_offset(row) +
                        input * grad_x.columns.stride;
      if (options.has_vector_results) {
        Vector<S, 4>::store(target, 0, results[half]);
        continue;
      }
      KANEXT_UNROLL
      for (int n = 0; n < 4; ++n) {
        if (input + n < problem.inputs) target[n * grad_x.columns.stride] = S(results[half][n]);
      }
    }
  };
  if (Inputs<C, 2, 4>::is_float(problem)) {
    store_all(float{});
  } else {
    store_all(typename C::Storage{});
  }
}

template <class C>
__global__ void __launch_bounds__(kThreads, 1)
    input_gradient_kernel(const __grid_constant__ Problem problem,
                          const __grid_constant__ Options options,
                          const __grid_constant__ Schedule schedule) {
  if constexpr (C::kIsCompiled) {
    using Core = typename C::Core;
    using S = typename C::Storage;
    constexpr int kStepCount = C::kPlaneCount / 2;
    const int quad_lane = threadIdx.x % 4;
    Pipeline<C::kIsHopper, C::kStageBytes> pipeline(schedule);

    for (int item = blockIdx.x; item < schedule.item_count; item += gridDim.x) {
      const int first_row = schedule.get_warp_row(item) + threadIdx.x % kWarp / 4;
      int64_t x_offsets[2];
      const S* y_rows[2];
      KANEXT_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int row = min(first_row + 8 * half, int(problem.rows) - 1);
        x_offsets[half] = problem.x.rows.get_offset(row);
        y_rows[half] = static_cast<const S*>(problem.y.data) + problem.y.rows.get_offset(row);
      }
      using Gradients = Vector<S, C::kPerVector>;
      Gradients next[C::kPlaneCount / 4][2];
      auto load_gradients = [&](int stage) {
        KANEXT_UNROLL
        for (int n = 0; n < C::kPlaneCount / 4; ++n) {
          const int output = stage * C::kStageOutputs + (4 * n + quad_lane) * C::kPerVector;
          const int64_t offset = problem.y.columns.get_offset(output);
          KANEXT_UNROLL
          for (int half = 0; half < 2; ++half) {
            next[n][half] =
                output < problem.outputs ? Gradients::load(y_rows[half], offset) : Gradients{};
          }
        }
      };
      load_gradients(0);

      typename Core::Sums sums = {};
      for (int group = 0; group < options.group_count; ++group) {
        const int input =
            (schedule.get_part(item) * options.group_count + group) * kGroupInputs + 4 * quad_lane;
        Inputs<C, 2, 4> inputs;
        inputs.load(problem, x_offsets, input, options.has_vector_inputs);
        float results[2][4] = {};
        KANEXT_ROLLED
        for (int chunk = 0; chunk < options.chunk_count; ++chunk) {
          typename Core::Sums totals = {};
          const unsigned char* stage = nullptr;
          KANEXT_ROLLED
          for (int index = 0; index < options.stage_count; ++index) {
            uint32_t words[C::kProductCount][kStepCount][4];
            KANEXT_UNROLL
            for (int n = 0; n < 2 * C::kPlaneCount; ++n) {
              const uint32_t word = next[n / 8][n % 2].words[n / 2 % 4];
              if constexpr (C::kIsHalf) {
                words[0][n / 4][n % 4] = word;
              } else {
                const float value = __uint_as_float(word);
                C::template encode<true>(&value, words[0][n / 4][n % 4],
                                         words[C::kProductCount - 1][n / 4][n % 4]);
              }
            }
            Core::pin_registers(words);
            const bool is_last = index + 1 == options.stage_count;
            if (options.stage_count > 1) load_gradients(is_last ? 0 : index + 1);
            stage = pipeline.acquire();
            const uint32_t address = ptx::get_shared_address(stage);
            pipeline.begin_products();
            Core::pin_registers(sums);
            if constexpr (C::kIsCorrected) {
              Core::template multiply_all<__nv_bfloat16>(sums, words[1], address + C::kProductBytes,
                                                         false);
            }
            Core::template multiply_all<S>(sums, words[0], address, C::kIsCorrected || index > 0);
            Core::commit();
            pipeline.end_products();
            Core::wait();
            Core::pin_registers(sums);
            if (!is_last) pipeline.release();
            KANEXT_UNROLL
            for (int n = 0; n < C::kIsCorrected * kColumns / 2; ++n) totals[n] += sums[n];
          }

          auto get_term = [&](int row, int index) {
            return (C::kIsCorrected ? totals : sums)[index / 2 * 4 + 2 * row + index % 2];
          };
          float x[2][4];
          inputs.convert(problem, options.has_vector_inputs, x);
          const auto* const segments = reinterpret_cast<const Segment*>(stage + C::kWeightBytes);
          evaluate_chunk<C::kIsSpline, 1>(
              problem, segments + quad_lane, x, [&](int row, int slot, auto window) {
                results[row][slot] +=
                    window.contract([&](int n) { return get_term(row, kChunkSize * slot + n); });
              });
          pipeline.release();
          evaluate_activations<1>(
              problem.base && chunk == 0, x, [&](int row, int slot, float value) {
                results[row][slot] += value * get_term(row, 4 * kChunkSize + slot);
              });
        }
        store_results<C>(problem, options, first_row, input, results);
      }
    }
    pipeline.drain();
  }
}

template <class C>
void launch_input_gradient(Context& context, const Problem& problem) {
  const PipelinePlan plan(context.gpu, ceil_div(problem.rows, kTileRows), C::kIsHopper,
                          C::kStageBytes, 1);
  const int64_t group_total = ceil_div(problem.inputs, kGroupInputs);

  Options options = {count_chunks(problem)};
  options.group_count =
      ceil_div(group_total, context.choose_split_count(plan.row_tiles, 1, group_total));
  options.stage_count = ceil_div(problem.outputs, C::kStageOutputs);
  options.has_vector_inputs = problem.x.is_vectorizable(problem.inputs, 4);
  options.has_vector_results = problem.grad_x.is_vectorizable(problem.inputs, 4);
  const int64_t part_count = ceil_div(group_total, options.group_count);
  const int part_stages = options.group_count * options.chunk_count * options.stage_count;
  auto* const stages =
      static_cast<unsigned char*>(context.allocate(part_count * part_stages * C::kStageBytes));
  const Schedule schedule = plan.make_schedule(stages, part_count, part_stages);

  context.launch(pack_kernel<C>,
                 {part_count * part_stages * C::kPlaneCount / 2, 0, 1, 2 * kColumns}, problem,
                 options, stages);
  context.launch(input_gradient_kernel<C>, plan.get_shape(schedule), problem, options, schedule);
}

}  // namespace

template <bool kIsHopper>
void run_input_gradient(Context& context, const Problem& problem) {
  dispatch_mode<kIsHopper>(problem, [&](auto mode) {
    using M = decltype(mode);
    if constexpr (kIsHopper && M::kIsHalf) {
      // A single stage keeps grad_y in registers.
      if (problem.tap_count == 1 && problem.outputs > 128 && problem.outputs <= 256) {
        return launch_input_gradient<Config<M, 32>>(context, problem);
      }
    }
    // mma.sync needs registers for operand B too.
    constexpr int kPlaneCount = kIsHopper                    ? 16 / M::kProductCount
                                : M::kIsHalf && M::kIsSpline ? 8
                                                             : 4;
    launch_input_gradient<Config<M, kPlaneCount>>(context, problem);
  });
}

template void run_input_gradient<false>(Context&, const Problem&);
template void run_input_gradient<true>(Context&, const Problem&);

}  // namespace kanext::cuda::tensor
