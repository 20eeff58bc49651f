// Streams packed weights, already in their shared-memory layout, through a ring of stages.
//
// Blocks are persistent: each takes every gridDim.x-th item, which is a tile of rows and a part of
// the packed stages. For each stage, all threads call acquire(), begin_products(), end_products()
// and release(), in that order.
#pragma once

#include "core.cuh"

namespace kanext::cuda::tensor {

// With wgmma the two warpgroups take turns, so that one evaluates while the other multiplies. What
// a thread wrote before it passed a turn is visible to both warpgroups from the next turn on.
struct Turns {
  static KANEXT_INLINE int get_warpgroup() { return threadIdx.x / 128; }

  static KANEXT_INLINE void start() {
    if (get_warpgroup() == 1) ptx::arrive_named_barrier(1, kThreads);
  }

  static KANEXT_INLINE void wait() { ptx::sync_named_barrier(1 + get_warpgroup(), kThreads); }

  static KANEXT_INLINE void pass(bool is_last_stage) {
    if (get_warpgroup() == 0 || !is_last_stage) {
      ptx::arrive_named_barrier(2 - get_warpgroup(), kThreads);
    }
  }
};

struct Schedule {
  KANEXT_INLINE int get_part(int item) const { return row_tiles.divide(item); }

  // The first row of this warp, if each warp of a tile advances by `warp_rows`.
  KANEXT_INLINE int get_warp_row(int item, int warp_rows = 16) const {
    return (row_tiles.get_remainder(item) * (kThreads / kWarp) + threadIdx.x / kWarp) * warp_rows;
  }

  const char* stages;
  Divisor row_tiles;  // a multiple of cluster_size, so that a cluster's blocks share their part
  int item_count;
  Divisor part_stages;
  int slot_count, cluster_size;
};

// With wgmma, thread 0 starts one bulk copy for each stage. A slot's "full" barrier counts its
// bytes, and its "empty" barrier the cluster's warps. With mma.sync, all threads copy with cp.async
// and meet at one barrier a stage.
template <bool kIsHopper, int kStageBytes>
class Pipeline {
 public:
  KANEXT_INLINE explicit Pipeline(const Schedule& schedule)
      : schedule_(schedule),
        stage_count_(((schedule.item_count - 1 - blockIdx.x) / gridDim.x + 1) *
                     schedule.part_stages.value) {
    if constexpr (kIsHopper) {
      if (threadIdx.x == 0) {
        KANEXT_ROLLED
        for (int slot = 0; slot < schedule_.slot_count; ++slot) {
          ptx::init_mbarrier(get_full_barrier(slot), 1);
          ptx::init_mbarrier(get_empty_barrier(slot), kThreads / kWarp * schedule_.cluster_size);
        }
        ptx::fence_mbarrier_init();
        ptx::fence_async_proxy();
      }
      __syncwarp();
      ptx::sync_cluster();
      if (threadIdx.x == 0) {
        KANEXT_ROLLED
        for (int slot = 0; slot < min(schedule_.slot_count, stage_count_); ++slot) copy(slot, slot);
      }
      __syncwarp();
      Turns::start();
    } else {
      copy(0, 0);
    }
  }

  // Waits for the next stage, and returns it.
  KANEXT_INLINE const unsigned char* acquire() const {
    if constexpr (kIsHopper) {
      ptx::wait_mbarrier(get_full_barrier(slot_), parity_);
    } else {
      ptx::wait_copies<0>();
      __syncthreads();
      if (stage_ + 1 < stage_count_) copy(stage_ + 1, slot_ ^ 1);
    }
    return get_shared_memory<unsigned char>(slot_ * kStageBytes);
  }

  KANEXT_INLINE void begin_products() const {
    if constexpr (kIsHopper) Turns::wait();
  }

  // Once the products are issued. Thread 0 would now idle, so it refills an earlier stage's slot:
  // the previous one, which the other warpgroup is about to release, or in a long ring the one
  // before.
  KANEXT_INLINE void end_products() const {
    if constexpr (kIsHopper) {
      Turns::pass(stage_ + 1 == stage_count_);
      const int lag = schedule_.slot_count >= 4 ? 2 : 1;
      const int next_stage = stage_ - lag + schedule_.slot_count;
      if (threadIdx.x == 0 && stage_ >= lag && next_stage < stage_count_) {
        const bool wraps = slot_ < lag;
        const int slot = slot_ - lag + (wraps ? schedule_.slot_count : 0);
        ptx::wait_mbarrier(get_empty_barrier(slot), parity_ ^ wraps);
        copy(next_stage, slot);
      }
      __syncwarp();
    }
  }

  // Once the products are complete, and this thread has read all that it needs of the stage.
  KANEXT_INLINE void release() {
    if constexpr (kIsHopper) {
      __syncwarp();
      const int lane = threadIdx.x % kWarp;
      if (lane < schedule_.cluster_size && stage_ + schedule_.slot_count < stage_count_) {
        ptx::arrive_mbarrier(get_empty_barrier(slot_), lane);
      }
      __syncwarp();
    }
    ++stage_;
    if (++slot_ == schedule_.slot_count) slot_ = 0, parity_ ^= 1;
  }

  // A block must not exit while its multicast copies may be in flight.
  KANEXT_INLINE void drain() const {
    if constexpr (kIsHopper) {
      __syncwarp();
      if (schedule_.cluster_size > 1) ptx::sync_cluster();
    }
  }

 private:
  KANEXT_INLINE uint32_t get_slot_address(int slot) const {
    return ptx::get_shared_address(shared_bytes) + slot * kStageBytes;
  }

  KANEXT_INLINE uint32_t get_full_barrier(int slot) const {
    return get_slot_address(schedule_.slot_count) + slot * 16;
  }

  KANEXT_INLINE uint32_t get_empty_barrier(int slot) const { return get_full_barrier(slot) + 8; }

  KANEXT_INLINE void copy(int stage, int slot) const {
    const Divisor& part_stages = schedule_.part_stages;
    const int64_t part = schedule_.get_part(blockIdx.x + part_stages.divide(stage) * gridDim.x);
    const char* const source =
        schedule_.stages +
        (part * part_stages.value + part_stages.get_remainder(stage)) * kStageBytes;
    const uint32_t target = get_slot_address(slot);
    if constexpr (kIsHopper) {
      const uint32_t full = get_full_barrier(slot);
      ptx::arrive_and_expect(full, kStageBytes);
      if (schedule_.cluster_size == 1) return ptx::copy_bulk(target, source, kStageBytes, full);
      static_assert(kStageBytes % (2 * kVectorBytes) == 0);
      const int offset = blockIdx.x % 2 * (kStageBytes / 2);
      ptx::multicast_bulk(target + offset, source + offset, kStageBytes / 2, full, 0b11);
    } else {
      KANEXT_UNROLL
      for (int start = 0; start < kStageBytes; start += kThreads * kVectorBytes) {
        const int offset = start + threadIdx.x * kVectorBytes;
        if (offset < kStageBytes) ptx::copy_async(target + offset, source + offset);
      }
      ptx::commit_copies();
    }
  }

  const Schedule& schedule_;
  const int stage_count_;
  int stage_ = 0, slot_ = 0, parity_ = 0;
};

// The host's side of a Pipeline, for a kernel with `occupancy` blocks on each multiprocessor.
struct PipelinePlan {
  PipelinePlan(const Gpu& gpu, int64_t tile_count, bool is_hopper, int stage_bytes, int occupancy)
      : stage_bytes(stage_bytes) {
    // Each block also takes 1 KB for the system, and 16 bytes of barriers for each slot.
    const int available_bytes = (gpu.shared_bytes + 1024) / occupancy - 1024;
    slot_count = is_hopper ? std::clamp(available_bytes / (stage_bytes + 16), 2, 6) : 2;
    // A pair of blocks shares each copy, because L2 cannot feed the tensor cores otherwise.
    cluster_size = is_hopper && tile_count > 1 ? 2 : 1;
    row_tiles = round_up(tile_count, cluster_size);
    capacity = std::max(gpu.multiprocessor_count * occupancy / cluster_size, 1) * cluster_size;
  }

  Schedule make_schedule(const void* stages, int64_t part_count, int part_stages) const {
    const int64_t item_count = row_tiles * part_count;
    if (ceil_div(item_count, capacity) * std::max(capacity, part_stages) > INT32_MAX) {
      throw std::length_error("the layer is too large for one CUDA launch");
    }
    return {static_cast<const char*>(stages),
            Divisor(row_tiles),
            int(item_count),
            Divisor(part_stages),
            slot_count,
            cluster_size};
  }

  LaunchShape get_shape(const Schedule& schedule) const {
    return {std::min(schedule.item_count, capacity), slot_count * (stage_bytes + 16), 1, kThreads,
            cluster_size};
  }

  int stage_bytes, slot_count, cluster_size, capacity;
  int64_t row_tiles;
};

}  // namespace kanext::cuda::tensor
