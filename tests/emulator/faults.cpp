#include "faults.h"

#include <numeric>
#include <ptx.cuh>
#include <vector>

namespace kanext::cuda::tensor {
namespace {

using Fault = std::string_view;

// Each thread copies its lower neighbour's value. Lower threads happen to run first, so a missing
// barrier leaves the result right.
__global__ void exchange_kernel(Fault fault, const float* input, float* output) {
  float* const shared = get_shared_memory<float>();
  const int thread = threadIdx.x;
  if (fault != "unwritten_shared" || thread != 7) {
    shared[thread + (fault == "shared_overrun")] = input[thread + (fault == "global_overrun")];
  }
  if (fault != "missing_barrier" && (fault != "divergent_barrier" || thread < kWarp)) {
    __syncthreads();
  }
  float value = shared[max(thread - 1, 0)];
  if (fault == "misaligned_load") value = reinterpret_cast<const float4*>(input + 1)->x;
  if (fault != "missing_barrier_before_reuse") __syncthreads();
  shared[thread] = value;
  if (fault != "missing_warp_barrier") __syncwarp();
  value = __shfl_xor_sync(~0u, shared[thread ^ 1], 1);
  output[thread] = value;
}

constexpr int kMmaTileBytes = 32 * kVectorBytes;

// A is 1, and B alternates between 1 and 3 along k. The metadata selects the 3s.
__global__ void mma_kernel(Fault fault, float initial_sum, const float* input, float* output) {
  const uint32_t tile = ptx::get_shared_address(get_shared_memory<float>());
  const int thread = threadIdx.x;
  if (thread < kWarp) {
    ptx::copy_async(tile + thread * kVectorBytes,
                    input + 4 * (thread + (fault == "copy_source_overrun")));
  }
  if (fault != "missing_copy_commit") ptx::commit_copies();
  if (fault == "store_to_copy_target" && thread == 0) *get_shared_memory<float>() = 0;
  if (fault == "late_copy_wait") __syncthreads();
  if (fault != "missing_copy_wait") ptx::wait_copies<0>();
  if (fault != "late_copy_wait") __syncthreads();

  uint32_t b[4] = {};
  if (fault != "divergent_ldmatrix" || thread != 3) {
    ptx::load_matrices(b, tile + thread % kWarp * kVectorBytes * (fault != "misaligned_ldmatrix") +
                              4 * (fault == "misaligned_ldmatrix"));
  }
  const uint32_t one = __float_as_uint(1) + (fault == "unrounded_tf32");
  const uint32_t a[4] = {one, one, one, one};
  // Selector 1 takes the metadata of lanes 2 and 3 of each quad.
  const bool has_metadata = (thread % 4 >= 2) != (fault == "metadata_in_wrong_lanes");
  const uint32_t metadata = fault == "invalid_tf32_metadata" ? 0xeeee9eee
                            : fault == "wrong_metadata"      ? 0x44444444
                                                             : 0xeeeeeeee;
  float sums[4] = {initial_sum, initial_sum, initial_sum, initial_sum};
  ptx::mma_sparse<float, 1>(sums, a, b, has_metadata ? metadata : 0);
  output[thread] = sums[thread % 4];
}

constexpr int kStageCount = 3, kClusterSize = 2, kPlaneBytes = 64 * kVectorBytes;
constexpr int kStageBytes = 4 * kPlaneBytes;

// Stages pass through one buffer, and each block copies half of each to both. A is 1, and stage n
// of B is n + 1; a sparse step adds 16 products and a dense one 16 more. Then a dense step
// multiplies ordinary stores of 6.
__global__ void wgmma_kernel(Fault fault, const __nv_bfloat16* input, float* output) {
  using Half = __nv_bfloat16;
  const uint32_t buffer = ptx::get_shared_address(get_shared_memory<Half>());
  const uint32_t full = buffer + kStageBytes, empty = full + 8;
  const int thread = threadIdx.x, rank = blockIdx.x;
  if (thread == 0) {
    ptx::init_mbarrier(full, 1);
    ptx::init_mbarrier(empty, kClusterSize * kThreads / kWarp + (fault == "wrong_arrival_count"));
    ptx::fence_mbarrier_init();
  }
  if (fault != "missing_cluster_barrier") ptx::sync_cluster();

  const uint64_t descriptor =
      (buffer & 0x3ffff) >> 4 | uint64_t{kPlaneBytes >> 4} << 16 | uint64_t{128 >> 4} << 32;
  const uint32_t ones = ptx::pack_halves<Half>(1, 1);
  uint32_t a[4] = {ones, ones, ones, ones};
  const uint32_t metadata = fault == "unordered_metadata" ? 0x9d8c4e41 : 0x9d8c4e44;
  float sums[32] = {};
  for (int stage = 0; stage < kStageCount; ++stage) {
    if (thread == 0) {
      if (stage > 0 && fault != "missing_empty_wait") ptx::wait_mbarrier(empty, (stage - 1) % 2);
      ptx::arrive_and_expect(full, kStageBytes + 16 * (fault == "wrong_byte_count"));
      const int offset = rank * kStageBytes / 2;
      ptx::multicast_bulk(buffer + offset, input + (stage * kStageBytes + offset) / sizeof(Half),
                          kStageBytes / 2, full, 0b11);
    }
    __syncwarp();
    // The first warpgroup waits for the copy, and passes it on through a named barrier.
    if (thread < 128) {
      const uint32_t parity = (stage + (fault == "wrong_parity")) % 2;
      if (fault != "missing_mbarrier_wait") ptx::wait_mbarrier(full, parity);
      ptx::arrive_named_barrier(1, kThreads);
    } else {
      ptx::sync_named_barrier(fault == "wrong_named_barrier" ? 2 : 1, kThreads);
    }
    if (fault != "missing_wgmma_fence") ptx::fence_wgmma();
    ptx::wgmma<Half, 0>(sums, a, descriptor, true, metadata);
    if (fault != "missing_fence_between_shapes") ptx::fence_wgmma();
    ptx::wgmma<Half, -1>(sums, a, descriptor, true, 0);
    ptx::commit_wgmma();
    if (fault == "overwritten_a") a[0] = 0;
    if (fault == "overwritten_accumulator") sums[0] = 0;
    if (fault != "early_release") ptx::wait_wgmma<0>();
    if (thread % kWarp < kClusterSize) ptx::arrive_mbarrier(empty, thread % kWarp);
    if (fault == "early_release") __syncthreads(), ptx::sync_cluster();
  }
  if (fault != "early_exit") ptx::sync_cluster();
  if (fault == "early_exit") return;

  get_shared_memory<uint2>()[thread] = {ptx::pack_halves<Half>(6, 6), ptx::pack_halves<Half>(6, 6)};
  if (fault != "missing_proxy_fence") ptx::fence_async_proxy();
  __syncthreads();
  ptx::fence_wgmma();
  ptx::wgmma<Half, -1>(sums, a, descriptor, true, 0);
  ptx::commit_wgmma();
  if (fault == "overwritten_b") __syncthreads(), get_shared_memory<uint2>()[thread] = {};
  const float early_sum = sums[thread % 32];
  if (fault != "missing_wgmma_wait") ptx::wait_wgmma<0>();
  output[rank * kThreads + thread] =
      fault == "early_accumulator_read" ? early_sum : sums[thread % 32];
}

template <class Kernel, class... Arguments>
double run_kernel(Kernel kernel, const LaunchShape& shape, const Arguments&... arguments) {
  Gpu gpu = {};
  cudaDeviceGetAttribute(&gpu.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0);
  std::vector<float> output(shape.cluster_size * kThreads);
  Context{gpu}.launch(kernel, shape, arguments..., output.data());
  return std::accumulate(output.begin(), output.end(), 0.0) / output.size();
}

}  // namespace
}  // namespace kanext::cuda::tensor

namespace emulator {

using namespace kanext::cuda;
using namespace kanext::cuda::tensor;

double run_exchange(std::string_view fault, int block_count, int thread_count, int shared_bytes) {
  const std::vector<float> input(kThreads, 1);
  const LaunchShape shape = {
      .block_count = block_count, .shared_bytes = shared_bytes, .thread_count = thread_count};
  return run_kernel(exchange_kernel, shape, fault, input.data());
}

double run_mma(std::string_view fault, float initial_sum) {
  std::vector<float> input(kMmaTileBytes / sizeof(float));
  for (size_t n = 0; n < input.size(); ++n) input[n] = n % 2 ? 3 : 1;
  const LaunchShape shape = {.block_count = 1, .shared_bytes = kMmaTileBytes};
  return run_kernel(mma_kernel, shape, fault, initial_sum, input.data());
}

double run_wgmma(std::string_view fault) {
  constexpr int kStageValues = kStageBytes / sizeof(__nv_bfloat16);
  std::vector<__nv_bfloat16> input(kStageCount * kStageValues);
  for (size_t n = 0; n < input.size(); ++n) input[n] = n / kStageValues + 1;
  const LaunchShape shape = {
      .block_count = kClusterSize, .shared_bytes = kStageBytes + 16, .cluster_size = kClusterSize};
  return run_kernel(wgmma_kernel, shape, fault, input.data());
}

}  // namespace emulator
