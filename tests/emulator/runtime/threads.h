// Runs the threads of a cluster as fibers.
//
// A thread runs until it waits, and the most recently woken one runs next. Each warp therefore gets
// as far ahead of the others as the kernel's synchronization allows.
#pragma once

#include "cuda_runtime.h"
#include "instructions.h"
#include "sanitizers.h"

namespace emulator {

constexpr unsigned kWarpSize = 32, kMaxBlockThreads = 1024, kMaxClusterSize = 2;
constexpr unsigned kMaxThreads = kMaxClusterSize * kMaxBlockThreads;
constexpr unsigned kMaxWarps = kMaxThreads / kWarpSize;

// For the deadlock report. `format` has at most two conversions, both of unsigned values.
struct WaitReason {
  bool operator==(const WaitReason&) const = default;

  const char* format;
  unsigned first = 0, second = 0;
};

struct Thread {
  unsigned get_id() const { return rank * kMaxBlockThreads + index; }  // within the cluster
  unsigned get_warp_id() const { return get_id() / kWarpSize; }
  unsigned get_lane() const { return index % kWarpSize; }

  unsigned rank, index;
  Thread* next;  // in its WaitList
  WaitReason wait_reason;
  void* stack_pointer;
  const void* stack_bottom;
  size_t stack_bytes;
  void* tsan_fiber;
};

struct WaitList {
  // Suspends the current thread until wake_all().
  void wait(const WaitReason&);
  void wake_all();

  Thread* head = nullptr;
};

extern Thread* current;
extern unsigned cluster_size;

bool has_block_exited(unsigned rank);
// Until all of its threads have exited. Fails if they deadlock.
void run_cluster(uint3 first_block, KernelCall);

// Called by run_cluster(), and defined beside the state that they reset or check.
void reset_warps();
void reset_barriers();
void reset_mbarriers();
void exit_warp();
void exit_copies();
void exit_wgmma();
void exit_mbarriers();  // by a block's last thread

}  // namespace emulator
