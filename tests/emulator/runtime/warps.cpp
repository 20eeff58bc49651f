#include "warps.h"

namespace emulator {
namespace {

constexpr char kSyncWarp[] = "waiting for the warp at __syncwarp";

struct Warp {
  void release_lanes() {
    arrived_count = 0;
    ++phase;
    waiters.wake_all();
  }

  const char* name;
  uint64_t immediate;
  unsigned live_count, arrived_count, phase;
  WaitList waiters;
  void* operands[kWarpSize];
  // Consecutive phases must not share one, or a lane that leaves the first late would be ordered
  // after those that have reached the second.
  Ordering orderings[2];
};

Warp warps[kMaxWarps];

[[noreturn]] void report_divergence(const char* first, const char* second) {
  fail("the lanes of a warp diverge: some are %s, and others %s", first, second);
}

void check_member_mask(unsigned member_mask) {
  if (member_mask != ~0u)
    fail("the member mask is %#x; only whole warps are emulated", member_mask);
}

struct Shuffle {
  uint64_t input, output;
  int source_lane;
};

void exchange_values(Lanes<Shuffle> lanes) {
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    lanes[lane]->output = lanes[lanes[lane]->source_lane]->input;
  }
}

void reduce_predicates(Lanes<int> lanes) {
  bool result = true;
  for (unsigned lane = 0; lane < kWarpSize; ++lane) result &= *lanes[lane] != 0;
  for (unsigned lane = 0; lane < kWarpSize; ++lane) *lanes[lane] = result;
}

}  // namespace

void reset_warps() {
  for (unsigned rank = 0; rank < cluster_size; ++rank) {
    for (unsigned first = 0; first < blockDim.x; first += kWarpSize) {
      warps[(rank * kMaxBlockThreads + first) / kWarpSize].live_count =
          min(kWarpSize, blockDim.x - first);
    }
  }
}

void exit_warp() {
  Warp& warp = warps[current->get_warp_id()];
  --warp.live_count;
  if (warp.arrived_count == 0) return;
  if (warp.name != kSyncWarp) report_divergence(warp.name, "have exited");
  if (warp.arrived_count == warp.live_count) warp.release_lanes();
}

bool converge_warp(const char* name, uint64_t immediate, Handler handler, void* operands) {
  Warp& warp = warps[current->get_warp_id()];
  if (warp.live_count < kWarpSize && name != kSyncWarp) report_divergence(name, "have exited");
  if (warp.arrived_count++ == 0) {
    warp.name = name;
    warp.immediate = immediate;
  } else if (warp.name != name) {
    report_divergence(warp.name, name);
  } else if (warp.immediate != immediate) {
    report_divergence(name, "are there with different uniform operands");
  }
  warp.operands[current->get_lane()] = operands;
  if (warp.arrived_count < warp.live_count) {
    warp.waiters.wait({name});
    return false;
  }
  if (handler) {
    const UntrackedScope untracked;
    handler(warp.operands);
  }
  warp.release_lanes();
  return true;
}

uint64_t shuffle(unsigned member_mask, uint64_t bits, int source_lane) {
  check_member_mask(member_mask);
  Shuffle shuffle = {bits, 0, source_lane};
  execute_in_warp<exchange_values>("waiting for the warp at a shuffle", 0, shuffle);
  return shuffle.output;
}

}  // namespace emulator

using namespace emulator;

void __syncwarp(unsigned member_mask) {
  check_member_mask(member_mask);
  Warp& warp = warps[current->get_warp_id()];
  Ordering& ordering = warp.orderings[warp.phase % 2];
  ordering.release();
  converge_warp(kSyncWarp);
  ordering.acquire();
}

int __all_sync(unsigned member_mask, int predicate) {
  check_member_mask(member_mask);
  execute_in_warp<reduce_predicates>("waiting for the warp at __all_sync", 0, predicate);
  return predicate;
}
