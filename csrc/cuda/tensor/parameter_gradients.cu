// grad_W = grad_yᵀ F. Operand A is grad_yᵀ, loaded straight from global memory. Operand B is one
// chunk of 16 inputs, in column 9 * input + term, which the block writes to shared memory while an
// earlier stage multiplies. It has no sparsity pattern along the rows.

#include "chunk.cuh"
#include "pipeline.cuh"

namespace kanext::cuda::tensor {
namespace {

constexpr int kGroupInputs = 16, kColumns = kGroupInputs * kChunkTerms;
constexpr int kPlaneCount = kThreads / kWarp;  // of each product; a warp writes one

template <class M, int kTileCount_>
struct Config : M {
  static constexpr int kTileCount = kTileCount_, kBlockOutputs = kTileRows * kTileCount;
  static constexpr int kStageRows = kPlaneCount * 4 * M::kPerWord;
  static constexpr int kProductBytes = kPlaneCount * kColumns * kVectorBytes;
  static constexpr int kStageBytes = M::kProductCount * kProductBytes;
  // Stages are written this far ahead. Warpgroups that take turns are up to one stage apart.
  static constexpr int kLookahead = M::kIsHopper ? 2 : 1, kSlotCount = 2 * kLookahead;
  static constexpr int kSharedBytes = kSlotCount * kStageBytes + kGroupInputs * sizeof(Segment);
  using Core = TensorCore<M::kIsHopper, kColumns>;
};

// A block takes one chunk of one group of inputs, one tile of outputs and one split of the rows.
struct Options {
  int chunk_count, group_count, tile_count, split_stages;
  float* partials;  // (splits, outputs, chunks, groups, kColumns)
};

// Writes the terms of one input at 2 * kPerWord rows: 8 bytes of each of 9 columns.
template <class C>
KANEXT_INLINE void store_terms(const Problem& problem, const Segment* segment,
                               const float (&x)[2 * C::kPerWord][1], bool is_silu, uint2* target) {
  constexpr int kRowCount = 2 * C::kPerWord;
  float activations[kRowCount];
  evaluate_activations<0>(is_silu, x, [&](int row, int, float value) { activations[row] = value; });
  auto store = [&](int term, const float* values) {
    uint2 main, correction;
    C::template encode<false>(values, main.x, correction.x);
    C::template encode<false>(values + C::kPerWord, main.y, correction.y);
    target[2 * term] = main;
    if constexpr (C::kIsCorrected) target[2 * term + C::kProductBytes / sizeof(uint2)] = correction;
  };
  store(kChunkSize, activations);
  if constexpr (C::kIsHalf && C::kIsSpline) {
    uint32_t words[kRowCount][4];
    evaluate_chunk<true, 0>(problem, segment, x, [&](int row, int, const Window& window) {
      window.template expand<typename C::Storage>(words[row]);
    });
    KANEXT_UNROLL
    for (int term = 0; term < kChunkSize; ++term) {
      const int word = term / 2, selector = term % 2 ? 0x7632 : 0x5410;
      target[2 * term] = {__byte_perm(words[0][word], words[1][word], selector),
                          __byte_perm(words[2][word], words[3][word], selector)};
    }
  } else {
    float terms[kChunkSize][kRowCount];
    evaluate_chunk<C::kIsSpline, 0>(problem, segment, x, [&](int row, int, auto window) {
      float values[kChunkSize];
      window.expand(values);
      KANEXT_UNROLL
      for (int term = 0; term < kChunkSize; ++term) terms[term][row] = values[term];
    });
    KANEXT_UNROLL
    for (int term = 0; term < kChunkSize; ++term) store(term, terms[term]);
  }
  if constexpr (C::kIsHopper) ptx::fence_async_proxy();
}

template <class C>
__global__ void __launch_bounds__(kThreads, 1)
    parameter_gradients_kernel(const __grid_constant__ Problem problem,
                               const __grid_constant__ Options options) {
  if constexpr (C::kIsCompiled) {
    using Core = typename C::Core;
    using S = typename C::Storage;
    using Gradients = Vector<S, 2 * C::kTileCount>;
    constexpr int kThreadRows = 2 * C::kPerWord;
    const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, quad_lane = lane % 4;
    const int column_tiles = options.chunk_count * options.group_count;
    const int column_tile = blockIdx.x % column_tiles, chunk = column_tile / options.group_count;
    const int input = column_tile % options.group_count * kGroupInputs + lane / 2;
    const int first_output = blockIdx.x / column_tiles % options.tile_count * C::kBlockOutputs +
                             threadIdx.x / 4 * 2 * C::kTileCount;
    const int split = blockIdx.x / column_tiles / options.tile_count;
    const int64_t first_row = int64_t{split} * options.split_stages * C::kStageRows;
    const int row_count = minimum(problem.rows - first_row, options.split_stages * C::kStageRows);
    const int stage_count = (row_count + C::kStageRows - 1) / C::kStageRows;

    Segment* const segment = get_shared_memory<Segment>(C::kSlotCount * C::kStageBytes) + lane / 2;
    if (warp == 0 && lane % 2 == 0) *segment = Segment::make(problem, input, chunk);

    // Rows past the end are 0 in both x and grad_y.
    Inputs<C, kThreadRows, 1> inputs;
    const int64_t x_offset = problem.x.get_offset(first_row, min(input, problem.inputs - 1));
    auto load_inputs = [&](int stage) {
      const int first = stage * C::kStageRows + (2 * warp + lane % 2) * kThreadRows;
      inputs.load_elements(
          problem, [&](int row, int) { return x_offset + (first + row) * problem.x.rows.stride; },
          [&](int row, int) { return first + row < row_count; });
    };
    auto store_stage = [&](int stage) {
      float x[kThreadRows][1];
      inputs.convert(problem, false, x);
      load_inputs(stage + 1);
      uint2* const plane = get_shared_memory<uint2>(
          unsigned(stage) % C::kSlotCount * C::kStageBytes + warp * Core::kPlaneBytes);
      store_terms<C>(problem, segment, x, problem.base && chunk == 0,
                     plane + lane / 2 * 2 * kChunkTerms + lane % 2);
    };

    Gradients next[kPlaneCount][C::kPerWord];
    // Outputs past the end repeat the first one, and are not stored.
    const int y_stride_bytes = problem.y.rows.stride * sizeof(S);
    const S* const y_source =
        static_cast<const S*>(problem.y.data) +
        problem.y.get_offset(first_row + quad_lane * C::kPerWord,
                             first_output < problem.outputs ? first_output : 0);
    auto load_gradients = [&](int stage) {
      const char* const source =
          reinterpret_cast<const char*>(y_source) + int64_t{stage * C::kStageRows} * y_stride_bytes;
      auto load_all = [&](auto is_valid) {
        KANEXT_UNROLL
        for (int n = 0; n < kPlaneCount * C::kPerWord; ++n) {
          const int plane = n / C::kPerWord, row = plane * 4 * C::kPerWord + n % C::kPerWord;
          next[plane][n % C::kPerWord] =
              is_valid(row) ? Gradients::load(source + int64_t{row} * y_stride_bytes, 0)
                            : Gradients{};
        }
      };
      const int remaining_rows = row_count - stage * C::kStageRows;
      if (remaining_rows >= C::kStageRows) {
        load_all([](int) { return true; });
      } else {
        load_all([&](int row) { return row + quad_lane * C::kPerWord < remaining_rows; });
      }
    };

    typename Core::Sums sums[C::kTileCount] = {}, totals[C::kTileCount] = {};
    load_inputs(0);
    load_gradients(0);
    __syncthreads();
    KANEXT_ROLLED
    for (int stage = 0; stage < C::kLookahead; ++stage) store_stage(stage);
    if constexpr (C::kIsHopper) Turns::start();
    KANEXT_ROLLED
    for (int stage = 0; stage < stage_count; ++stage) {
      uint32_t words[C::kProductCount][C::kTileCount][kPlaneCount / 2][4];
      KANEXT_UNROLL
      for (int n = 0; n < 2 * kPlaneCount * C::kTileCount; ++n) {
        const int tile = n / (2 * kPlaneCount), plane = n / 2 % kPlaneCount, half = n % 2;
        uint32_t& main = words[0][tile][plane / 2][n % 4];
        if constexpr (C::kIsHalf) {
          main = __byte_perm(next[plane][0].words[tile], next[plane][1].words[tile],
                             half ? 0x7632 : 0x5410);
        } else {
          const float value = __uint_as_float(next[plane][0].words[2 * tile + half]);
          C::template encode<true>(&value, main,
                                   words[C::kProductCount - 1][tile][plane / 2][n % 4]);
        }
      }
      Core::pin_registers(words);
      load_gradients(stage + 1);
      if constexpr (C::kIsHopper) {
        Turns::wait();
      } else {
        __syncthreads();
      }
      const uint32_t address =
          ptx::get_shared_address(shared_bytes) + unsigned(stage) % C::kSlotCount * C::kStageBytes;
      Core::pin_registers(sums);
      KANEXT_UNROLL
      for (int tile = 0; tile < C::kTileCount; ++tile) {
        if constexpr (C::kIsCorrected) {
          Core::template multiply_all<__nv_bfloat16>(sums[tile], words[1][tile],
                                                     address + C::kProductBytes, false);
        }
        Core::template multiply_all<S>(sums[tile], words[0][tile], address, true);
      }
      Core::commit();
      if constexpr (C::kIsHopper) Turns::pass(stage + 1 == stage_count);
      store_stage(stage + C::kLookahead);
      Core::wait();
      Core::pin_registers(sums);
      Core::pin_registers(words);
      KANEXT_UNROLL
      for (int n = 0; n < C::kIsCorrected * kColumns / 2; ++n) totals[0][n] += sums[0][n];
    }

    KANEXT_UNROLL
    for (int n = 0; n < 2 * C::kTileCount; ++n) {
      if (first_output + n >= problem.outputs) continue;
      const float* const results = (C::kIsCorrected ? totals : sums)[n / 2] + n % 2 * 2;
      const int64_t row = int64_t{split} * problem.outputs + first_output + n;
      float2* const target = reinterpret_cast<float2*>(
          options.partials + (row * column_tiles + column_tile) * kColumns);
      KANEXT_UNROLL
      for (int block = 0; block < kColumns / 8; ++block) {
        target[4 * block + quad_lane] = {results[4 * block], results[4 * block + 1]};
      }
    }
  }
}

template <class C>
void launch_parameter_gradients(Context& context, const Problem& problem) {
  static_assert(C::kTileCount == 1 || !C::kIsCorrected);
  constexpr int kMinimumStages = 4;      // in a split, to repay its partial sums
  constexpr int kMaximumRows = 1 << 16;  // in a split: one float would lose digits over more
  Options options = {count_chunks(problem), int(ceil_div(problem.inputs, kGroupInputs)),
                     int(ceil_div(problem.outputs, C::kBlockOutputs))};
  const int64_t split_blocks =
      int64_t{options.chunk_count} * options.group_count * options.tile_count;
  const int64_t stage_total = ceil_div(problem.rows, C::kStageRows);
  const int waves = ceil_div(ceil_div(problem.rows, kMaximumRows) * split_blocks,
                             context.gpu.multiprocessor_count);
  options.split_stages = ceil_div(
      stage_total,
      context.choose_split_count(split_blocks, waves, ceil_div(stage_total, kMinimumStages)));
  const int split_count = ceil_div(stage_total, options.split_stages);
  const int64_t chunk_stride = int64_t{options.group_count} * kColumns;
  const GradientLayout layout = {kChunkSize, kChunkTerms, chunk_stride,
                                 chunk_stride * options.chunk_count};
  options.partials = static_cast<float*>(
      context.allocate(layout.width * problem.outputs * split_count * sizeof(float)));

  context.launch(parameter_gradients_kernel<C>, {split_blocks * split_count, C::kSharedBytes},
                 problem, options);
  reduce_gradients(context, problem, options.partials, split_count, layout);
}

}  // namespace

template <bool kIsHopper>
void run_parameter_gradients(Context& context, const Problem& problem) {
  dispatch_mode<kIsHopper>(problem, [&](auto mode) {
    using M = decltype(mode);
    // Two tiles evaluate the basis half as often, where the registers suffice.
    if constexpr (kIsHopper && !M::kIsCorrected && (M::kIsSpline || !M::kIsHalf)) {
      if (problem.outputs > kTileRows) {
        return launch_parameter_gradients<Config<M, 2>>(context, problem);
      }
    }
    launch_parameter_gradients<Config<M, 1>>(context, problem);
  });
}

template void run_parameter_gradients<false>(Context&, const Problem&);
template void run_parameter_gradients<true>(Context&, const Problem&);

}  // namespace kanext::cuda::tensor
