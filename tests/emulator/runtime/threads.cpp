#include "threads.h"

#include <sys/mman.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>

dim3 blockDim, gridDim;

// Saves the callee-saved registers and swaps stacks. swapcontext's system calls are too slow for a
// switch at every tensor-core instruction.
extern "C" [[gnu::visibility("hidden")]] void swap_stacks(void** save, void* restore);
// clang-format off
asm(R"(
  .pushsection .text
swap_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");
// clang-format on

namespace emulator {

Thread* current;
unsigned cluster_size;

namespace {

constexpr size_t kStackBytes = 512 * 1024, kGuardBytes = 64 * 1024;
constexpr WaitReason kExited = {"exited"};

Thread host, threads[kMaxClusterSize][kMaxBlockThreads];
Thread* previous;
WaitList ready;
KernelCall kernel_call;
uint3 first_block_index;
unsigned live_counts[kMaxClusterSize];
Ordering cluster_start, block_ends[kMaxClusterSize];

void push(WaitList& list, Thread& thread) {
  thread.next = list.head;
  list.head = &thread;
}

Thread& pop(WaitList& list) {
  Thread& thread = *list.head;
  list.head = thread.next;
  return thread;
}

void finish_switch([[maybe_unused]] void* fake_stack) {
  // This is also how the bounds of the host's stack become known.
  ASAN(
      __sanitizer_finish_switch_fiber(fake_stack, &previous->stack_bottom, &previous->stack_bytes));
}

// To the next ready thread, or to the host if there is none.
void switch_thread() {
  previous = current;
  current = ready.head ? &pop(ready) : &host;
  void* fake_stack = nullptr;
  ASAN(__sanitizer_start_switch_fiber(&fake_stack, current->stack_bottom, current->stack_bytes));
  TSAN(__tsan_switch_to_fiber(current->tsan_fiber, __tsan_switch_to_fiber_no_sync));
  swap_stacks(&previous->stack_pointer, current->stack_pointer);
  finish_switch(fake_stack);
}

void run_fiber() {
  finish_switch(nullptr);
  while (true) {
    cluster_start.acquire();
    kernel_call.invoke(kernel_call.closure);
    exit_copies();
    exit_wgmma();
    exit_warp();
    block_ends[current->rank].release();
    if (--live_counts[current->rank] == 0) {
      block_ends[current->rank].acquire();
      exit_mbarriers();
      block_ends[current->rank].release();
    }
    current->wait_reason = kExited;
    switch_thread();
  }
}

void create_fiber(Thread& thread, unsigned rank, unsigned index) {
  void* const memory = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED || mprotect(memory, kGuardBytes, PROT_NONE)) {
    fail("cannot allocate a stack");
  }
  char* const bottom = static_cast<char*>(memory) + kGuardBytes;
  // Staggered, so that the lanes' frames are in different cache sets.
  void** const top = reinterpret_cast<void**>(bottom + kStackBytes - index % 64 * 320);
  // As swap_stacks would leave it: six registers under the return address.
  top[-2] = reinterpret_cast<void*>(run_fiber);
  thread.rank = rank;
  thread.index = index;
  thread.stack_pointer = top - 8;
  thread.stack_bottom = bottom;
  thread.stack_bytes = kStackBytes;
  TSAN(thread.tsan_fiber = __tsan_create_fiber(0));
}

[[noreturn]] void report_deadlock() {
  for (unsigned rank = 0; rank < cluster_size; ++rank) {
    for (unsigned begin = 0, end = 0; begin < blockDim.x; begin = end) {
      const WaitReason& reason = threads[rank][begin].wait_reason;
      while (end < blockDim.x && threads[rank][end].wait_reason == reason) ++end;
      std::fprintf(stderr, "rank %u, threads %u to %u: ", rank, begin, end - 1);
      std::fprintf(stderr, reason.format, reason.first, reason.second);
      std::fputc('\n', stderr);
    }
  }
  fail("deadlock: every thread that has not exited is waiting, as listed above");
}

}  // namespace

unsigned get_thread_index() { return current->index; }
bool has_block_exited(unsigned rank) { return live_counts[rank] == 0; }

uint3 get_block_index() {
  return {first_block_index.x + current->rank, first_block_index.y, first_block_index.z};
}

void fail(const char* format, ...) {
  std::va_list arguments;
  va_start(arguments, format);
  std::fputs("CUDA emulator: ", stderr);
  std::vfprintf(stderr, format, arguments);
  va_end(arguments);
  std::fprintf(stderr, " (block %u, %u", blockIdx.x, blockIdx.y);
  if (current != &host) std::fprintf(stderr, "; thread %u", current->index);
  std::fputs(")\n", stderr);
  std::abort();
}

void WaitList::wait(const WaitReason& reason) {
  current->wait_reason = reason;
  push(*this, *current);
  switch_thread();
}

void WaitList::wake_all() {
  while (head) push(ready, pop(*this));
}

void run_cluster(uint3 first_block, KernelCall call) {
  current = &host;
  TSAN(host.tsan_fiber = __tsan_get_current_fiber());
  first_block_index = first_block;
  kernel_call = call;
  reset_warps();
  reset_barriers();
  reset_mbarriers();
  // Clusters alternate between starting with their first thread and with their last.
  const bool is_reversed = (first_block.x / cluster_size + first_block.y) % 2;
  const unsigned thread_count = cluster_size * blockDim.x;
  for (unsigned n = 0; n < thread_count; ++n) {
    const unsigned id = is_reversed ? n : thread_count - 1 - n;
    const unsigned rank = id / blockDim.x, index = id % blockDim.x;
    if (!threads[rank][index].stack_pointer) create_fiber(threads[rank][index], rank, index);
    push(ready, threads[rank][index]);
    ++live_counts[rank];
  }
  cluster_start.release();
  switch_thread();
  for (unsigned rank = 0; rank < cluster_size; ++rank) {
    if (!has_block_exited(rank)) report_deadlock();
    block_ends[rank].acquire();
  }
}

}  // namespace emulator
