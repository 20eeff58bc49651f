// wgmma. From its issue until the wait for its group, the accumulator registers hold NaN, and
// neither they nor its operands may change.

#include <algorithm>
#include <bit>
#include <cstring>
#include <vector>

#include "products.h"
#include "shared_memory.h"

namespace emulator {
namespace {

constexpr unsigned kGroupWarps = 4;
constexpr uint32_t kPoison = 0xffffffff;

struct Issue : Fragments {
  Shape shape;
  int column_count;
  uint64_t descriptor;
  bool accumulate;
};

struct Operation {
  unsigned group;
  float* first_sums;  // lane 0's, which identify the accumulator
  const uint32_t* a_registers[kWarpSize];
  uint32_t a[kWarpSize][4];
  std::vector<const unsigned char*> b_addresses;
  std::vector<CoreMatrix> b;
};

struct Accumulator {
  struct Tile {
    float sums[kWarpSize][4];
  };

  float* registers[kWarpSize];
  std::vector<Tile> tiles;
  int unfenced_depth;  // the k of its last wgmma, or 0 after a fence
};

struct Warp {
  std::vector<Operation> operations;
  std::vector<Accumulator> accumulators;
  unsigned committed_count;
  bool is_fenced;
  uint64_t history;  // a hash of the instructions since the last wait
  Ordering completion;
};

struct Warpgroup {
  unsigned arrived_count;
  uint64_t history;
  WaitList waiters;
};

Warp warps[kMaxWarps];
Warpgroup warpgroups[kMaxWarps / kGroupWarps];

Warp& get_warp() { return warps[current->get_warp_id()]; }

// K-major without swizzling: the leading offset is between core matrices along k, and the stride
// offset between those along n.
void read_b(const Issue& issue, Operation& operation) {
  constexpr uint64_t kField = 0x3fff;
  if (issue.descriptor & ~(kField | kField << 16 | kField << 32)) {
    fail("the descriptor %#lx has swizzle, base offset or reserved bits", issue.descriptor);
  }
  const uint32_t start = (issue.descriptor & kField) << 4;
  const uint32_t leading_offset = (issue.descriptor >> 16 & kField) << 4;
  const uint32_t stride_offset = (issue.descriptor >> 32 & kField) << 4;
  const int depth_count = issue.shape.get_core_matrix_count();
  const int matrix_count = issue.column_count / kTileColumns * depth_count;
  operation.b.reserve(matrix_count);
  operation.b_addresses.reserve(matrix_count);
  for (int n = 0; n < matrix_count; ++n) {
    const uint32_t address =
        extend_address(start + n / depth_count * stride_offset + n % depth_count * leading_offset);
    const unsigned char* const data =
        resolve_address("operand B of wgmma", address, current->rank, sizeof(CoreMatrix));
    check_copies_complete("wgmma", data, sizeof(CoreMatrix));
    check_async_visibility(data, sizeof(CoreMatrix));
    operation.b_addresses.push_back(data);
    operation.b.push_back(*reinterpret_cast<const CoreMatrix*>(data));
  }
}

void report_b_reads(const Operation& operation) {
  for (const unsigned char* data : operation.b_addresses) report_read(data, sizeof(CoreMatrix));
}

// Moves the values out of the registers, unless an incomplete wgmma already has.
Accumulator& acquire_accumulator(Warp& warp, Lanes<Issue> lanes) {
  const size_t tile_count = lanes[0]->column_count / kTileColumns;
  for (Accumulator& accumulator : warp.accumulators) {
    if (accumulator.registers[0] != lanes[0]->sums) continue;
    if (accumulator.tiles.size() != tile_count) fail("incomplete wgmmas overlap in their sums");
    return accumulator;
  }
  Accumulator& accumulator = warp.accumulators.emplace_back();
  accumulator.tiles.resize(tile_count);
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    float* const registers = accumulator.registers[lane] = lanes[lane]->sums;
    for (size_t n = 0; n < 4 * tile_count; ++n) {
      accumulator.tiles[n / 4].sums[lane][n % 4] = registers[n];
      registers[n] = __uint_as_float(kPoison);
    }
  }
  return accumulator;
}

void release_accumulator(const Accumulator& accumulator) {
  uint32_t common_bits = kPoison;
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    float* const registers = accumulator.registers[lane];
    for (size_t n = 0; n < 4 * accumulator.tiles.size(); ++n) {
      common_bits &= __float_as_uint(registers[n]);
      registers[n] = accumulator.tiles[n / 4].sums[lane][n % 4];
    }
  }
  if (common_bits != kPoison) fail("the accumulator of an incomplete wgmma was overwritten");
}

void issue_operation(Lanes<Issue> lanes) {
  Warp& warp = get_warp();
  const Issue& issue = *lanes[0];
  if (!warp.is_fenced) fail("wgmma needs a fence_wgmma() first, and again after each wait");
  Operation& operation = warp.operations.emplace_back();
  operation.group = warp.committed_count;
  operation.first_sums = issue.sums;
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    operation.a_registers[lane] = lanes[lane]->a;
    std::memcpy(operation.a[lane], lanes[lane]->a, sizeof operation.a[lane]);
  }
  read_b(issue, operation);

  Accumulator& accumulator = acquire_accumulator(warp, lanes);
  if (accumulator.unfenced_depth && accumulator.unfenced_depth != issue.shape.get_depth()) {
    fail("wgmmas of different shapes on one accumulator need a fence_wgmma() between them");
  }
  accumulator.unfenced_depth = issue.shape.get_depth();
  const MatrixA a(issue.shape, reinterpret_cast<Lanes<const Fragments>>(lanes));
  const CoreMatrix* b = operation.b.data();
  for (Accumulator::Tile& tile : accumulator.tiles) {
    if (!issue.accumulate) tile = {};
    a.multiply(b, tile.sums);
    b += issue.shape.get_core_matrix_count();
  }
}

void check_operands_unchanged(const Operation& operation) {
  const UntrackedScope untracked;
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    if (std::memcmp(operation.a[lane], operation.a_registers[lane], sizeof operation.a[lane])) {
      fail("operand A of an incomplete wgmma was overwritten");
    }
  }
  for (size_t n = 0; n < operation.b.size(); ++n) {
    if (std::memcmp(&operation.b[n], operation.b_addresses[n], sizeof(CoreMatrix))) {
      fail("operand B of an incomplete wgmma was overwritten");
    }
  }
}

// No warp's wgmma completes unless the whole warpgroup has issued it. This orders no memory.
void converge_warpgroup(Warp& warp) {
  Warpgroup& group = warpgroups[current->get_warp_id() / kGroupWarps];
  if (group.arrived_count++ == 0) group.history = warp.history;
  if (group.history != warp.history) fail("the warps of a warpgroup issued different wgmmas");
  if (group.arrived_count < kGroupWarps * kWarpSize) {
    group.waiters.wait({"waiting for the warpgroup at wait_wgmma"});
  } else {
    group.arrived_count = 0;
    group.waiters.wake_all();
  }
}

void complete_operations(Warp& warp, unsigned pending_count) {
  auto end = warp.operations.begin();
  for (; end != warp.operations.end() && end->group + pending_count < warp.committed_count; ++end) {
    check_operands_unchanged(*end);
    report_b_reads(*end);
  }
  warp.completion.release();
  const UntrackedScope untracked;
  warp.operations.erase(warp.operations.begin(), end);
  std::erase_if(warp.accumulators, [&](const Accumulator& accumulator) {
    const bool is_complete = std::ranges::none_of(warp.operations, [&](const Operation& operation) {
      return operation.first_sums == accumulator.registers[0];
    });
    if (is_complete) release_accumulator(accumulator);
    return is_complete;
  });
  warp.is_fenced = false;
  warp.history = 0;
}

}  // namespace

void wgmma(Format format, int selector, int column_count, float* sums, const uint32_t* a,
           uint64_t descriptor, bool accumulate, uint32_t metadata) {
  Issue issue = {{sums, a, metadata}, {format, selector}, column_count, descriptor, accumulate};
  const uint64_t instruction =
      descriptor ^
      (issue.shape.encode() << 47 | uint64_t{accumulate} << 51 | uint64_t(column_count) << 52);
  if (!execute_in_warp<issue_operation>("waiting for the warp at wgmma", instruction, issue))
    return;
  Warp& warp = get_warp();
  warp.history = std::rotl(warp.history * 0x9e3779b97f4a7c15, 31) + instruction;
  report_b_reads(warp.operations.back());
  warp.completion.release();
}

void instructions::fence_wgmma() {
  if (!converge_warp("waiting for the warp at fence_wgmma")) return;
  get_warp().is_fenced = true;
  for (Accumulator& accumulator : get_warp().accumulators) accumulator.unfenced_depth = 0;
}

void instructions::commit_wgmma() {
  if (converge_warp("waiting for the warp at commit_wgmma")) ++get_warp().committed_count;
}

void wait_wgmma(unsigned pending_count) {
  Warp& warp = get_warp();
  converge_warpgroup(warp);
  if (converge_warp("waiting for the warp at wait_wgmma", pending_count)) {
    complete_operations(warp, pending_count);
  }
  warp.completion.acquire();
}

void exit_wgmma() {
  Warp& warp = get_warp();
  if (!warp.operations.empty()) fail("a thread exits with an incomplete wgmma");
  warp.committed_count = 0;
  warp.is_fenced = false;
}

}  // namespace emulator
