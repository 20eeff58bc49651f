// The device's limits, and kernel launches.

#include <map>
#include <stdexcept>

#include "shared_memory.h"

namespace emulator {
namespace {

constexpr size_t kDefaultSharedLimit = 48 * 1024;

int device_multiprocessor_count = kDefaultMultiprocessorCount;
int device_shared_bytes = kMaxSharedBytes;
std::map<void*, size_t> shared_limits;  // by kernel

uint3 get_cluster_shape(const cudaLaunchConfig_t& config) {
  for (unsigned n = 0; n < config.numAttrs; ++n) {
    const cudaLaunchAttribute& attribute = config.attrs[n];
    if (attribute.id == cudaLaunchAttributeClusterDimension) return attribute.val.clusterDim;
  }
  return {1, 1, 1};
}

bool is_within(unsigned count, unsigned maximum) { return count >= 1 && count <= maximum; }

}  // namespace

void configure(int multiprocessor_count, int shared_bytes) {
  if (multiprocessor_count < 1)
    throw std::invalid_argument("multiprocessor_count must be positive");
  if (shared_bytes < int{kDefaultSharedLimit} || shared_bytes > kMaxSharedBytes) {
    throw std::invalid_argument("shared_bytes must be between 48 KiB and 227 KiB");
  }
  device_multiprocessor_count = multiprocessor_count;
  device_shared_bytes = shared_bytes;
  shared_limits.clear();
}

cudaError_t set_shared_limit(void* kernel, int byte_count) {
  if (byte_count < 0 || byte_count > device_shared_bytes) return cudaErrorInvalidValue;
  shared_limits[kernel] = byte_count;
  return cudaSuccess;
}

cudaError_t launch(void* kernel, const cudaLaunchConfig_t& config, KernelCall call) {
  const dim3 grid = config.gridDim, block = config.blockDim;
  const uint3 cluster = get_cluster_shape(config);
  // Blocks and clusters are emulated along x only.
  if (!is_within(grid.x, INT32_MAX) || !is_within(grid.y, 65535) || !is_within(grid.z, 65535) ||
      !is_within(block.x, kMaxBlockThreads) || block.y != 1 || block.z != 1 ||
      !is_within(cluster.x, kMaxClusterSize) || cluster.y != 1 || cluster.z != 1 ||
      grid.x % cluster.x) {
    return cudaErrorInvalidConfiguration;
  }
  const size_t shared_limit = shared_limits.try_emplace(kernel, kDefaultSharedLimit).first->second;
  if (config.dynamicSmemBytes > shared_limit) return cudaErrorInvalidValue;
  gridDim = grid;
  blockDim = block;
  cluster_size = cluster.x;
  allocate_shared_memory(config.dynamicSmemBytes);
  // Last block first: one that writes past its part then corrupts results that are already there.
  for (unsigned z = grid.z; z-- > 0;) {
    for (unsigned y = grid.y; y-- > 0;) {
      for (unsigned x = grid.x; x > 0; x -= cluster_size) {
        reset_shared_memory();
        run_cluster({x - cluster_size, y, z}, call);
      }
    }
  }
  return cudaSuccess;
}

}  // namespace emulator

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrMultiProcessorCount ? emulator::device_multiprocessor_count
                                                       : emulator::device_shared_bytes;
  return cudaSuccess;
}
