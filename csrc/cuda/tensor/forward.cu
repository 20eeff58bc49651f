// y = F Wᵀ. Each thread evaluates the basis F directly into its A fragments.
//
// The order of the summed index is free, so in each stage a thread owns one chunk of kSlotCount
// whole inputs, for two rows. The pack kernel writes the weights in that order. Functions r and
// r + 4 of a B-spline are never both non-zero, so side by side they have the tensor cores' sparsity
// pattern.
//
// With few outputs the evaluation dominates, and a convolution would repeat it for every tap. So
// the 3 taps along a line can be "folded" into the columns: a warp multiplies 16 consecutive pixels
// with each tap's weights, and adds the shifted products into 14 outputs.

#include "chunk.cuh"
#include "pipeline.cuh"

namespace kanext::cuda::tensor {
namespace {

template <class M, int kTileOutputs_, bool kIsFolded_ = false>
struct Config : M {
  static constexpr bool kIsFolded = kIsFolded_;
  static constexpr int kTileOutputs = kTileOutputs_;
  static constexpr int kColumns = kTileOutputs * (kIsFolded ? kFoldedTaps : 1);
  static constexpr int kWarpRows = kIsFolded ? 16 - (kFoldedTaps - 1) : 16;
  static constexpr int kSlotCount = 2 * M::kPerWord, kStageInputs = 4 * kSlotCount;
  static constexpr int kPlaneCount = 18;  // of each product: 16 for the chunks and 2 for SiLU
  static constexpr int kProductBytes = kPlaneCount * kColumns * kVectorBytes;
  static constexpr int kWeightBytes = M::kProductCount * kProductBytes;
  static constexpr int kStageBytes = kWeightBytes + kStageInputs * sizeof(Segment);
  static constexpr int kOccupancy =
      kColumns == 64 && !M::kIsCorrected && (M::kIsSpline || M::kIsHopper) ? 2 : 1;
  using Core = TensorCore<M::kIsHopper, kColumns>;

  // The row of x that a thread has in the upper (0) or lower (1) half of its fragments.
  static KANEXT_INLINE int get_row(const Schedule& schedule, int item, int half) {
    const int quad = threadIdx.x % kWarp / 4;
    return schedule.get_warp_row(item, kWarpRows) + (kIsFolded ? 2 * quad + half : quad + 8 * half);
  }
};

// A part is one split of one tile of columns, and has `group_count` groups of kStageInputs inputs.
struct Options {
  int chunk_count, group_count, split_count;
  bool has_vector_inputs, has_vector_outputs;
  float *bias, *partials;  // the bias is padded to whole tiles
  int pitch;               // of the partials
};

// A thread has 8 of every 32 outputs: consecutive ones for a vector store, and otherwise every
// fourth, so that a quad's stores are consecutive.
KANEXT_INLINE int get_output(int block, int quad_lane, int index, bool is_vectorized) {
  return 32 * block + (is_vectorized ? 8 * quad_lane + index : 4 * index + quad_lane);
}

// A thread packs one chunk of one edge.
template <class C>
__global__ void __launch_bounds__(kThreads)
    pack_kernel(const __grid_constant__ Problem problem, Options options, unsigned char* stages) {
  constexpr int kStageBlocks = C::kColumns * C::kStageInputs / kThreads;
  const int stage = blockIdx.x / kStageBlocks, chunk = stage % options.chunk_count;
  const int tile_groups = options.group_count * options.split_count;
  const int group = stage / options.chunk_count % tile_groups;
  const int tile = stage / options.chunk_count / tile_groups;
  const int column = (blockIdx.x % kStageBlocks * kThreads + threadIdx.x) / C::kStageInputs;
  const int quad_lane = threadIdx.x / C::kSlotCount % 4, slot = threadIdx.x % C::kSlotCount;
  const int input = group * C::kStageInputs + threadIdx.x % C::kStageInputs;
  const int output = tile * C::kTileOutputs +
                     get_output(column % C::kTileOutputs / 32, column % 8 / 2,
                                column % 32 / 8 * 2 + column % 2, options.has_vector_outputs);
  const bool is_edge = output < problem.outputs && input < problem.inputs;
  int64_t edge = int64_t{output} * problem.inputs + input;
  if constexpr (C::kIsFolded) {
    const int channel = problem.channels.get_remainder(input), tap = column / C::kTileOutputs;
    edge = (edge - channel) * kFoldedTaps + tap * problem.channels.value + channel;
  }

  float terms[kChunkTerms];
  dispatch_storage<float>(problem.parameter_dtype, [&](auto type) {
    using P = decltype(type);
    KANEXT_UNROLL
    for (int n = 0; n < kChunkTerms; ++n) {
      terms[n] = load_weight<P>(problem, is_edge, edge, chunk, n);
    }
    if (problem.bias && input == 0 && chunk == 0 && column < C::kTileOutputs) {
      options.bias[output] = is_edge ? read<P>(problem.bias, output) : 0;
    }
  });

  unsigned char* const target = stages + int64_t{stage} * C::kStageBytes;
  auto get_word = [&](int plane, int word) {
    return reinterpret_cast<uint32_t*>(target) + (plane * C::kColumns + column) * 4 + word;
  };
  auto store = [&](uint32_t* word, float low, float high) {
    const float values[] = {low, high};
    C::template encode<false>(values, *word, word[C::kIsCorrected * C::kProductBytes / 4]);
  };
  constexpr int kSlotWords = kChunkSize / C::kPerWord;
  KANEXT_UNROLL
  for (int n = 0; n < kSlotWords; ++n) {
    const int index = slot * kSlotWords + n;
    if constexpr (C::kIsSpline) {
      const int function = C::kIsHalf ? n : n / 2 + n % 2 * 4;
      store(get_word(index / 2 * 2 + quad_lane / 2, quad_lane % 2 * 2 + n % 2), terms[function],
            terms[function + 4 * C::kIsHalf]);
    } else {
      store(get_word(index, quad_lane), terms[n * C::kPerWord], terms[n * C::kPerWord + 1]);
    }
  }
  uint32_t* const base_word = get_word(16 + slot / C::kPerWord, quad_lane);
  if constexpr (C::kIsHalf) {
    using S = typename C::Storage;
    reinterpret_cast<S*>(base_word)[slot % 2] = S(terms[kChunkSize]);
  } else {
    store(base_word, terms[kChunkSize], 0);
  }
  if (column == 0) {
    reinterpret_cast<Segment*>(target + C::kWeightBytes)[4 * slot + quad_lane] =
        Segment::make(problem, input, chunk);
  }
}

// Transposes the 4 × 4 nibbles that a quad holds in each half of `word`.
[[maybe_unused]] KANEXT_INLINE uint32_t transpose_nibbles(uint32_t word) {
  const uint32_t keep = threadIdx.x & 1 ? 0xf0f0f0f0u : 0x0f0f0f0fu;
  const uint32_t other = __shfl_xor_sync(~0u, word, 1);
  word = (word & keep) | (__funnelshift_l(other, other, threadIdx.x & 1 ? 28 : 4) & ~keep);
  return __byte_perm(word, __shfl_xor_sync(~0u, word, 2), threadIdx.x & 2 ? 0x3715 : 0x6240);
}

// A thread's part of operand A for one stage.
template <class C>
struct Fragments {
  static constexpr int kChunkSteps = C::kIsSpline ? 4 : 8;

  KANEXT_INLINE uint32_t& get_word(int product, int index, int row) {
    return words[product][index / 2][index % 2 * 2 + row];
  }

  KANEXT_INLINE void set_word(int index, int row, const float* values) {
    C::template encode<true>(values, get_word(0, index, row),
                             get_word(C::kProductCount - 1, index, row));
  }

  KANEXT_INLINE void evaluate(const Problem& problem, const Segment* segments,
                              const float (&x)[2][C::kSlotCount], bool is_silu,
                              uint32_t residue_selectors) {
    uint32_t upper_counts[C::kSlotCount][2];  // of residues r whose non-zero function is r + 4
    evaluate_chunk<C::kIsSpline, 0>(problem, segments, x, [&](int row, int slot, auto window) {
      if constexpr (C::kIsSpline) upper_counts[slot][row] = min(max(window.first, 0), 4);
      if constexpr (C::kIsSpline && C::kIsHalf) {
        window.template order_by_residue<typename C::Storage>(
            residue_selectors, get_word(0, 2 * slot, row), get_word(0, 2 * slot + 1, row));
      } else {
        constexpr int kSlotWords = 2 * kChunkSteps / C::kSlotCount;
        float values[kSlotWords * C::kPerWord];
        if constexpr (C::kIsSpline) {
          window.order_by_residue(values);
        } else {
          window.expand(values);
        }
        KANEXT_UNROLL
        for (int n = 0; n < kSlotWords; ++n) {
          set_word(slot * kSlotWords + n, row, values + n * C::kPerWord);
        }
      }
    });
    float activations[2][C::kSlotCount];
    evaluate_activations<0>(
        is_silu, x, [&](int row, int slot, float value) { activations[row][slot] = value; });
    KANEXT_UNROLL
    for (int n = 0; n < 4; ++n) {
      set_word(2 * kChunkSteps + n / 2, n % 2, activations[n % 2] + n / 2 * C::kPerWord);
    }
    KANEXT_UNROLL
    for (int pair = 0; pair < 2 * C::kIsSpline; ++pair) {
      uint32_t nibbles;
      if constexpr (C::kIsHalf) {  // a table of the two nibbles for 0 to 4 upper residues
        const auto &even = upper_counts[2 * pair], &odd = upper_counts[2 * pair + 1];
        nibbles =
            __byte_perm(0x9d8d8988u, 0xddu, even[0] + 16 * odd[0] + 256 * even[1] + 4096 * odd[1]);
      } else {  // 0x4 selects the first word of two, and 0xe the second
        const auto& counts = upper_counts[pair];
        nibbles =
            0x44444444u | 0xaaaau >> (16 - 4 * counts[0]) | 0xaaaau >> (16 - 4 * counts[1]) << 16;
      }
      metadata[pair] = transpose_nibbles(nibbles);
    }
    C::Core::pin_registers(words);
    if constexpr (C::kIsSpline) C::Core::pin_registers(metadata);
  }

  template <int kProduct>
  KANEXT_INLINE void multiply(typename C::Core::Sums& sums, uint32_t address,
                              bool accumulate) const {
    using Core = typename C::Core;
    using S = typename C::template Factor<kProduct>;
    address += kProduct * C::kProductBytes;
    Core::fence();
    KANEXT_UNROLL
    for (int step = 0; step < kChunkSteps; ++step, accumulate = true) {
      const auto& a = words[kProduct][step];
      const uint32_t planes = address + step * (16 / kChunkSteps) * Core::kPlaneBytes;
      if constexpr (!C::kIsSpline) {
        Core::template multiply<S>(sums, a, planes, accumulate);
      } else if (step % 2 == 0) {
        Core::template multiply<S, 0>(sums, a, planes, accumulate, metadata[step / 2]);
      } else {
        Core::template multiply<S, 1>(sums, a, planes, accumulate, metadata[step / 2]);
      }
    }
    if constexpr (C::kIsSpline) Core::fence();
    Core::template multiply<S>(sums, words[kProduct][kChunkSteps], address + 16 * Core::kPlaneBytes,
                               true);
  }

  uint32_t words[C::kProductCount][kChunkSteps + 1][4];  // [product][step][register]
  uint32_t metadata[2];                                  // each serves two sparse steps
};

template <class C>
KANEXT_INLINE void store_results(const Problem& problem, const Options& options,
                                 const Schedule& schedule, int item, typename C::Core::Sums& sums) {
  using S = typename C::Storage;
  if constexpr (C::kIsFolded) {  // the next quad has the next two pixels
    constexpr int kTapSums = C::kTileOutputs / 2;
    KANEXT_UNROLL
    for (int n = 0; n < kTapSums / 2; ++n) {
      const int even = n / 2 * 4 + n % 2, odd = even + 2;
      sums[even] += sums[kTapSums + odd] + __shfl_down_sync(~0u, sums[2 * kTapSums + even], 4);
      sums[odd] += __shfl_down_sync(~0u, sums[kTapSums + even] + sums[2 * kTapSums + odd], 4);
    }
  }
  const int part = schedule.get_part(item);
  const int tile = part / options.split_count, split = part % options.split_count;
  if (problem.bias && options.split_count == 1) {  // last, so that no sum rounds at its magnitude
    const float* const bias = options.bias + tile * C::kTileOutputs;
    KANEXT_UNROLL
    for (int n = 0; n < C::kTileOutputs / 4; ++n) {
      const float value =
          bias[get_output(n / 8, threadIdx.x % 4, n % 8, options.has_vector_outputs)];
      sums[n / 2 * 4 + n % 2] += value;
      sums[n / 2 * 4 + n % 2 + 2] += value;
    }
  }
  KANEXT_UNROLL
  for (int half = 0; half < 2; ++half) {
    int64_t row = C::get_row(schedule, item, half);
    if (row >= problem.rows) continue;
    if constexpr (C::kIsFolded) {
      const int pixel = problem.line_pixels.get_remainder(row);
      if (threadIdx.x % kWarp / 4 * 2 >= C::kWarpRows || pixel >= problem.line_outputs) continue;
      row = problem.line_pixels.divide(row) * problem.line_outputs + pixel;
    }
    S* const y = static_cast<S*>(problem.y.data) + problem.y.rows.get_offset(row);
    KANEXT_UNROLL
    for (int block = 0; block < C::kTileOutputs / 32; ++block) {
      const int first = tile * C::kTileOutputs +
                        get_output(block, threadIdx.x % 4, 0, options.has_vector_outputs);
      if (first >= problem.outputs) continue;
      float values[8];
      KANEXT_UNROLL
      for (int n = 0; n < 8; ++n) values[n] = sums[16 * block + n / 2 * 4 + 2 * half + n % 2];
      if (options.split_count > 1) {
        const int64_t offset = (split * problem.rows + row) * options.pitch + first;
        Vector<float, 8>::store(options.partials, offset, values);
      } else if (options.has_vector_outputs) {
        Vector<S, 8>::store(y, first, values);
      } else {
        KANEXT_UNROLL
        for (int n = 0; n < 8; ++n) {
          const int output = first + 4 * n;
          if (output < problem.outputs) y[output * problem.y.columns.stride] = S(values[n]);
        }
      }
    }
  }
}

template <class C>
__global__ void __launch_bounds__(kThreads, C::kOccupancy)
    forward_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Options options,
                   const __grid_constant__ Schedule schedule) {
  if constexpr (C::kIsCompiled) {
    using Core = typename C::Core;
    const int quad_lane = threadIdx.x % 4;
    Pipeline<C::kIsHopper, C::kStageBytes> pipeline(schedule);

    const uint32_t residue_selectors = Window::make_residue_selectors();

    // x is loaded a group ahead, also from one item to the next.
    Inputs<C, 2, C::kSlotCount> inputs;
    int64_t row_offsets[2];
    int next_input;
    auto load_inputs = [&](int item, int group) {
      if (group == 0) {
        KANEXT_UNROLL
        for (int half = 0; half < 2; ++half) {
          const int row = min(C::get_row(schedule, item, half), int(problem.rows) - 1);
          row_offsets[half] = problem.x.rows.get_offset(row);
        }
        const int split = schedule.get_part(item) % options.split_count;
        next_input = (split * options.group_count * 4 + quad_lane) * C::kSlotCount;
      }
      inputs.load(problem, row_offsets, next_input, options.has_vector_inputs);
      next_input += C::kStageInputs;
    };

    load_inputs(blockIdx.x, 0);
    for (int item = blockIdx.x; item < schedule.item_count; item += gridDim.x) {
      // Tensor cores truncate their sums, so fp32 adds each stage to `totals` with ordinary
      // rounding.
      typename Core::Sums sums = {}, totals = {};
      for (int group = 0; group < options.group_count; ++group) {
        float x[2][C::kSlotCount];
        inputs.convert(problem, options.has_vector_inputs, x);
        const bool is_last = group + 1 == options.group_count;
        load_inputs(is_last ? item + gridDim.x : item, is_last ? 0 : group + 1);
        KANEXT_ROLLED
        for (int chunk = 0; chunk < options.chunk_count; ++chunk) {
          const unsigned char* const stage = pipeline.acquire();
          Fragments<C> fragments;
          fragments.evaluate(problem,
                             reinterpret_cast<const Segment*>(stage + C::kWeightBytes) + quad_lane,
                             x, problem.base && chunk == 0, residue_selectors);
          const uint32_t address = ptx::get_shared_address(stage);
          pipeline.begin_products();
          Core::pin_registers(sums);
          if constexpr (C::kIsCorrected) fragments.template multiply<1>(sums, address, false);
          fragments.template multiply<0>(sums, address, true);
          Core::commit();
          pipeline.end_products();
          Core::wait();
          Core::pin_registers(sums);
          pipeline.release();
          KANEXT_UNROLL
          for (int n = 0; n < C::kIsCorrected * C::kColumns / 2; ++n) totals[n] += sums[n];
        }
      }
      store_results<C>(problem, options, schedule, item, C::kIsCorrected ? totals : sums);
    }
    pipeline.drain();
  }
}

template <class C>
void launch_forward(Context& context, const Problem& problem) {
  const PipelinePlan plan(context.gpu, ceil_div(problem.rows, kThreads / kWarp * C::kWarpRows),
                          C::kIsHopper, C::kStageBytes, C::kOccupancy);
  const int64_t tile_count = ceil_div(problem.outputs, C::kTileOutputs);
  const int64_t group_total = ceil_div(problem.inputs, C::kStageInputs);
  constexpr int kMinimumGroups = 4;  // in a split, to repay its partial sums
  const int64_t maximum_splits = C::kIsFolded ? 1 : ceil_div(group_total, kMinimumGroups);

  Options options = {count_chunks(problem)};
  options.group_count = ceil_div(
      group_total,
      context.choose_split_count(plan.row_tiles * tile_count, C::kOccupancy, maximum_splits));
  options.split_count = ceil_div(group_total, options.group_count);
  options.has_vector_inputs = problem.x.is_vectorizable(problem.inputs, C::kSlotCount);
  options.has_vector_outputs =
      options.split_count > 1 || problem.y.is_vectorizable(problem.outputs, 8);
  options.bias = static_cast<float*>(context.allocate(tile_count * C::kColumns * sizeof(float)));
  options.pitch = round_up(problem.outputs, 8);
  if (options.split_count > 1) {
    options.partials = static_cast<float*>(
        context.allocate(options.split_count * problem.rows * options.pitch * sizeof(float)));
  }
  const int64_t part_count = tile_count * options.split_count;
  const int part_stages = options.group_count * options.chunk_count;
  auto* const stages =
      static_cast<unsigned char*>(context.allocate(part_count * part_stages * C::kStageBytes));
  const Schedule schedule = plan.make_schedule(stages, part_count, part_stages);

  context.launch(pack_kernel<C>,
                 {part_count * part_stages * C::kColumns * C::kStageInputs / kThreads}, problem,
                 options, stages);
  context.launch(forward_kernel<C>, plan.get_shape(schedule), problem, options, schedule);
  if (options.split_count > 1) {
    reduce_outputs(context, problem, options.partials, options.split_count, options.pitch);
  }
}

}  // namespace

template <bool kIsHopper>
void run_forward(Context& context, const Problem& problem) {
  dispatch_mode<kIsHopper>(problem, [&](auto mode) {
    using M = decltype(mode);
    if constexpr (kIsHopper && !M::kIsCorrected) {
      if (problem.line_outputs) return launch_forward<Config<M, 64, true>>(context, problem);
    }
    // Wide tiles evaluate the basis fewer times. Registers and shared memory limit the width.
    constexpr int kMaximumColumns = (kIsHopper ? 256 : 128) / M::kProductCount;
    if constexpr (kMaximumColumns >= 256) {
      if (problem.outputs > 128) return launch_forward<Config<M, 256>>(context, problem);
    }
    if constexpr (kMaximumColumns >= 128) {
      if (problem.outputs > 64) return launch_forward<Config<M, 128>>(context, problem);
    }
    launch_forward<Config<M, 64>>(context, problem);
  });
}

template void run_forward<false>(Context&, const Problem&);
template void run_forward<true>(Context&, const Problem&);

}  // namespace kanext::cuda::tensor
