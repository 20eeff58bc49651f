// __syncthreads, named barriers and the cluster barrier.

#include <bitset>

#include "warps.h"

namespace emulator {
namespace {

constexpr int kBarrierCount = 16;

struct Barrier {
  // `line` is that of a __syncthreads, and otherwise 0.
  void arrive(unsigned thread_count, int line, bool is_blocking, const WaitReason& reason) {
    if (arrived_count++ == 0) {
      expected_count = thread_count;
      expected_line = line;
    } else if (line != expected_line) {
      fail("threads wait at different barriers, on lines %d and %d", expected_line, line);
    } else if (thread_count != expected_count) {
      fail("a barrier has the thread counts %u and %u in one phase", expected_count, thread_count);
    }
    if (has_arrived[current->get_id()]) fail("a warp arrives twice in one phase of a barrier");
    has_arrived[current->get_id()] = true;
    Ordering& ordering = orderings[phase % 2];
    ordering.release();
    if (arrived_count == expected_count) {
      reset();
      waiters.wake_all();
    } else if (is_blocking) {
      waiters.wait(reason);
    }
    if (is_blocking) ordering.acquire();
  }

  void reset() {
    if (arrived_count == 0) return;
    const UntrackedScope untracked;
    has_arrived.reset();
    arrived_count = 0;
    ++phase;
  }

  unsigned arrived_count, expected_count, phase;
  int expected_line;
  std::bitset<kMaxThreads> has_arrived;
  WaitList waiters;
  Ordering orderings[2];  // by the phase's parity
};

Barrier block_barriers[kMaxClusterSize][kBarrierCount], cluster_barrier;

void arrive_at_named_barrier(int index, int thread_count, bool is_blocking) {
  if (index < 0 || index >= kBarrierCount) fail("the barrier index %d is outside [0, 16)", index);
  if (thread_count <= 0 || thread_count % kWarpSize) {
    fail("a barrier's thread count %d is not a positive multiple of 32", thread_count);
  }
  converge_warp("waiting for the warp at a named barrier", 2 * index + is_blocking);
  block_barriers[current->rank][index].arrive(
      thread_count, 0, is_blocking,
      {"waiting at named barrier %u, for %u threads", unsigned(index), unsigned(thread_count)});
}

}  // namespace

void reset_barriers() {
  for (unsigned rank = 0; rank < cluster_size; ++rank) {
    for (Barrier& barrier : block_barriers[rank]) barrier.reset();
  }
}

void instructions::sync_named_barrier(int index, int thread_count) {
  arrive_at_named_barrier(index, thread_count, true);
}

void instructions::arrive_named_barrier(int index, int thread_count) {
  arrive_at_named_barrier(index, thread_count, false);
}

void instructions::sync_cluster() {
  converge_warp("waiting for the warp at the cluster barrier");
  cluster_barrier.arrive(cluster_size * blockDim.x, 0, true, {"waiting at the cluster barrier"});
}

}  // namespace emulator

void __syncthreads(int line) {
  using namespace emulator;
  block_barriers[current->rank][0].arrive(blockDim.x, line, true,
                                          {"waiting at __syncthreads on line %u", unsigned(line)});
}
