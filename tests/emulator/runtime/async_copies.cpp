// cp.async. A copy completes only when its thread waits for its group.

#include <vector>

#include "shared_memory.h"

namespace emulator {
namespace {

struct Queue {
  struct Entry {
    Copy copy;
    unsigned group;
  };

  std::vector<Entry> entries;
  unsigned committed_count;
};

Queue queues[kMaxThreads];

}  // namespace

void instructions::copy_async(uint32_t target, const void* source) {
  const Copy copy = {resolve_address("a cp.async target", target, current->rank, kVectorBytes),
                     source, kVectorBytes};
  copy.begin();
  Queue& queue = queues[current->get_id()];
  queue.entries.push_back({copy, queue.committed_count});
}

void instructions::commit_copies() { ++queues[current->get_id()].committed_count; }

void wait_copies(unsigned pending_count) {
  Queue& queue = queues[current->get_id()];
  std::erase_if(queue.entries, [&](const Queue::Entry& entry) {
    if (entry.group + pending_count >= queue.committed_count) return false;
    report_write(entry.copy.target, kVectorBytes);
    entry.copy.complete(false);
    return true;
  });
}

void exit_copies() {
  Queue& queue = queues[current->get_id()];
  queue.entries.clear();
  queue.committed_count = 0;
}

}  // namespace emulator
