// Replaces CUDA's header, so that the unmodified kernels and their launch code run on a CPU.
//
// Clusters run one after another, with one fiber per thread; see runtime/threads.h.
#pragma once

#include <cstddef>

#include "basis/math.h"
#include "intrinsics.h"

// Unrolling would only cost compile time here.
#undef KANEXT_UNROLL
#define KANEXT_UNROLL

#define __global__
#define __device__
#define __host__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...)

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorInvalidConfiguration };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount, cudaDevAttrMaxSharedMemoryPerBlockOptin };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaLaunchAttributeID { cudaLaunchAttributeIgnore, cudaLaunchAttributeClusterDimension };
using cudaStream_t = struct Stream*;

struct cudaFuncAttributes {
  int maxThreadsPerBlock;
};

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  union {
    uint3 clusterDim;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

namespace emulator {

constexpr int kFeatureLevel = 90;
// Few multiprocessors, so that small layers meet both split and unsplit sums.
constexpr int kDefaultMultiprocessorCount = 3;
constexpr int kMaxSharedBytes = 227 * 1024;

struct KernelCall {
  void (*invoke)(const void* closure);
  const void* closure;
};

// Sets what the device reports and enforces.
void configure(int multiprocessor_count, int shared_bytes);
cudaError_t set_shared_limit(void* kernel, int byte_count);
cudaError_t launch(void* kernel, const cudaLaunchConfig_t&, KernelCall);

}  // namespace emulator

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int device);
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "beyond CUDA's launch limits"; }

inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

inline const char* cudaGetErrorName(cudaError_t error) {
  return error == cudaErrorInvalidValue ? "cudaErrorInvalidValue" : "cudaErrorInvalidConfiguration";
}

// Answers for the probe kernel, whose launch bound encodes the feature level.
template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel*) {
  attributes->maxThreadsPerBlock = 32 * (1 + emulator::kFeatureLevel / 10);
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int byte_count) {
  return emulator::set_shared_limit(reinterpret_cast<void*>(kernel), byte_count);
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "CUDA's limit on a kernel's parameters");
  const auto body = [&] { kernel(arguments...); };
  const auto invoke = [](const void* closure) { (*static_cast<decltype(&body)>(closure))(); };
  return emulator::launch(reinterpret_cast<void*>(kernel), *config, {invoke, &body});
}
