// mbarriers, and the bulk copies that signal them. A copy completes only when a thread waits for
// the phase that it belongs to.

#include <deque>
#include <vector>

#include "shared_memory.h"

namespace emulator {
namespace {

constexpr uint32_t kMaxCount = (1 << 20) - 1;  // of arrivals, and of expected bytes

// What an mbarrier's 8 bytes of shared memory hold here, so that overwriting them is detected.
struct Handle {
  static constexpr uint32_t kMagic = 0xffb4ff51;
  uint32_t magic, index;
};

struct Mbarrier {
  void arrive() {
    if (pending_count == 0) fail("an mbarrier has more than its %u arrivals in a phase", count);
    orderings[parity].release();
    --pending_count;
    update_phase(waiters.head);
  }

  void update_phase(bool has_waiter) {
    if (pending_count > 0) return;
    if (issued_bytes > expected_bytes) {
      fail("an mbarrier expects %u bytes, but copies deliver %u", expected_bytes, issued_bytes);
    }
    if (issued_bytes < expected_bytes || (issued_bytes > 0 && !has_waiter)) return;
    for (const Copy& copy : copies) copy.complete(true);
    copies.clear();
    issued_bytes = expected_bytes = 0;
    pending_count = count;
    parity ^= 1;
    waiters.wake_all();
  }

  Handle* handle;
  uint32_t count, pending_count;
  uint32_t expected_bytes = 0, issued_bytes = 0, parity = 0;
  std::vector<Copy> copies;
  WaitList waiters;
  Ordering orderings[2];  // by the phase's parity
};

std::deque<Mbarrier> mbarriers[kMaxClusterSize];

Handle* resolve_handle(uint32_t address, unsigned rank) {
  return reinterpret_cast<Handle*>(
      resolve_address("an mbarrier", address, rank, sizeof(Handle), sizeof(Handle)));
}

Mbarrier& get_mbarrier(uint32_t address, unsigned rank) {
  const Handle* const handle = resolve_handle(address, rank);
  report_read(handle, sizeof(Handle));
  if (handle->magic != Handle::kMagic || handle->index >= mbarriers[rank].size()) {
    fail("the mbarrier at address %#x of rank %u is uninitialized or overwritten", address, rank);
  }
  return mbarriers[rank][handle->index];
}

// To ThreadSanitizer, a block's bulk copies are the accesses of one more thread. Only the mbarrier
// then orders them before a reader, even if that reader issued them.
struct CopyEngineScope {
#ifdef EMULATE_WITH_TSAN
  CopyEngineScope() {
    static void* engines[kMaxClusterSize];
    static Ordering issues[kMaxClusterSize];
    void*& engine = engines[current->rank];
    if (!engine) engine = __tsan_create_fiber(0);
    issues[current->rank].release();
    __tsan_switch_to_fiber(engine, __tsan_switch_to_fiber_no_sync);
    issues[current->rank].acquire();
  }

  ~CopyEngineScope() {
    __tsan_switch_to_fiber(current->tsan_fiber, __tsan_switch_to_fiber_no_sync);
  }
#endif
};

void issue_copy(uint32_t target, const void* source, uint32_t byte_count, uint32_t address,
                unsigned rank) {
  [[maybe_unused]] const CopyEngineScope engine;
  Mbarrier& barrier = get_mbarrier(address, rank);
  const Copy copy = {resolve_address("a bulk copy's target", target, rank, byte_count), source,
                     byte_count};
  copy.begin();
  barrier.orderings[barrier.parity].release();
  const UntrackedScope untracked;
  barrier.copies.push_back(copy);
  barrier.issued_bytes += byte_count;
  barrier.update_phase(barrier.waiters.head);
}

}  // namespace

void reset_mbarriers() {
  const UntrackedScope untracked;
  for (auto& block_mbarriers : mbarriers) block_mbarriers.clear();
}

void exit_mbarriers() {
  for (const Mbarrier& barrier : mbarriers[current->rank]) {
    if (!barrier.copies.empty()) fail("a block exits with an incomplete bulk copy into it");
    // Races with any remote arrival that is not ordered before the exit.
    report_write(barrier.handle, sizeof(Handle));
  }
}

void instructions::init_mbarrier(uint32_t address, int arrival_count) {
  if (arrival_count < 1 || arrival_count > int{kMaxCount}) {
    fail("an mbarrier's arrival count %d is outside [1, 2^20)", arrival_count);
  }
  Handle* const handle = resolve_handle(address, current->rank);
  report_write(handle, sizeof(Handle));
  const UntrackedScope untracked;
  *handle = {Handle::kMagic, uint32_t(mbarriers[current->rank].size())};
  mbarriers[current->rank].push_back({handle, uint32_t(arrival_count), uint32_t(arrival_count)});
}

void instructions::arrive_mbarrier(uint32_t address, uint32_t rank) {
  get_mbarrier(address, rank).arrive();
}

void instructions::arrive_and_expect(uint32_t address, uint32_t byte_count) {
  Mbarrier& barrier = get_mbarrier(address, current->rank);
  barrier.expected_bytes += byte_count;
  if (barrier.expected_bytes > kMaxCount) fail("an mbarrier expects 2^20 bytes or more");
  barrier.arrive();
}

void instructions::wait_mbarrier(uint32_t address, uint32_t parity) {
  if (parity > 1) fail("an mbarrier's parity is %u, not 0 or 1", parity);
  Mbarrier& barrier = get_mbarrier(address, current->rank);
  if (barrier.parity == parity) barrier.update_phase(true);
  // As on a GPU, a thread misses its phase if the next one completes before it runs again.
  while (barrier.parity == parity) {
    barrier.waiters.wait({"waiting at the mbarrier at address %#x for parity %u", address, parity});
    if (barrier.parity == parity) barrier.update_phase(true);
  }
  barrier.orderings[parity].acquire();
}

void instructions::copy_bulk(uint32_t target, const void* source, uint32_t byte_count,
                             uint32_t barrier) {
  issue_copy(target, source, byte_count, barrier, current->rank);
}

void instructions::multicast_bulk(uint32_t target, const void* source, uint32_t byte_count,
                                  uint32_t barrier, uint16_t block_mask) {
  for (unsigned rank = 0; block_mask >> rank; ++rank) {
    if (block_mask >> rank & 1) issue_copy(target, source, byte_count, barrier, rank);
  }
}

}  // namespace emulator
