// Types and launching for all the kernels. `S` is a tensor's type and `C` its accumulator type.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "../basis/math.h"
#include "kernels.h"

// Unrolled, these loops would keep more values alive than there are registers.
#define KANEXT_ROLLED _Pragma("unroll 1")
#define KANEXT_HOST_DEVICE __host__ __device__ __forceinline__

namespace kanext::cuda {

constexpr int kThreads = 256;
constexpr int kWarp = 32;
constexpr int kVectorBytes = 16;

template <class S>
using Accumulator = std::conditional_t<std::is_same_v<S, double>, double, float>;

// Calls body with a value of the type `dtype`.
template <class Body>
void dispatch_dtype(Dtype dtype, const Body& body) {
  if (dtype == Dtype::float32) body(float{});
  if (dtype == Dtype::float64) body(double{});
  if (dtype == Dtype::float16) body(__half{});
  if (dtype == Dtype::bfloat16) body(__nv_bfloat16{});
}

// The same inside a kernel, for the dtypes whose accumulator type is C.
template <class C, class Body>
KANEXT_INLINE void dispatch_storage(Dtype dtype, const Body& body) {
  if constexpr (std::is_same_v<C, double>) {
    body(double{});
  } else if (dtype == Dtype::float32) {
    body(float{});
  } else if (dtype == Dtype::float16) {
    body(__half{});
  } else {
    body(__nv_bfloat16{});
  }
}

KANEXT_HOST_DEVICE constexpr int get_item_size(Dtype dtype) {
  return dtype == Dtype::float64 ? 8 : dtype == Dtype::float32 ? 4 : 2;
}

KANEXT_HOST_DEVICE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
KANEXT_HOST_DEVICE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
KANEXT_HOST_DEVICE constexpr int64_t minimum(int64_t a, int64_t b) { return a < b ? a : b; }

struct Range {
  int64_t begin, end;
};

// Split `index` of [0, size), cut at multiples of `unit`. The last splits may be empty.
KANEXT_INLINE Range get_split(int64_t size, int split_count, int index, int unit = 1) {
  const int64_t step = round_up(ceil_div(size, split_count), unit);
  return {minimum(size, index * step), minimum(size, (index + 1) * step)};
}

template <class S>
KANEXT_INLINE Accumulator<S> read(const void* tensor, int64_t index) {
  return Accumulator<S>(static_cast<const S*>(tensor)[index]);
}

template <class C>
KANEXT_INLINE C read(const void* tensor, Dtype dtype, int64_t index) {
  C value;
  dispatch_storage<C>(dtype, [&](auto type) { value = read<decltype(type)>(tensor, index); });
  return value;
}

template <class C>
KANEXT_INLINE void write(void* tensor, Dtype dtype, int64_t index, C value) {
  dispatch_storage<C>(dtype, [&](auto type) {
    static_cast<decltype(type)*>(tensor)[index] = decltype(type)(value);
  });
}

KANEXT_INLINE int64_t get_global_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

// The block's dynamic shared memory.
extern __shared__ __align__(128) unsigned char shared_bytes[];

template <class T>
KANEXT_INLINE T* get_shared_memory(int byte_offset = 0) {
  return reinterpret_cast<T*>(shared_bytes + byte_offset);
}

inline void check_status(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // reported here, so not again by the next call
  throw std::runtime_error(std::string(cudaGetErrorName(status)) + ": " +
                           cudaGetErrorString(status));
}

struct LaunchShape {
  int64_t block_count;
  int shared_bytes = 0;
  int group_count = 1;  // blockIdx.y
  int thread_count = kThreads;
  int cluster_size = 1;
};

// Hands out workspace and launches kernels. A dry run only adds up the workspace, so that one piece
// of code both sizes and uses it.
struct Context {
  const Gpu& gpu;
  char* workspace = nullptr;
  bool is_dry_run = false;
  int64_t used_bytes = 0;

  void* allocate(int64_t byte_count) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(workspace) + used_bytes;
    used_bytes += round_up(byte_count, 256);
    return reinterpret_cast<void*>(address);
  }

  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), const LaunchShape& shape,
              const Arguments&... arguments) const {
    if (shape.block_count > INT32_MAX) {
      throw std::length_error("the layer is too large for one CUDA launch");
    }
    if (is_dry_run) return;
    if (shape.shared_bytes > 48 * 1024) {
      // Always the same value, so that calls from two threads cannot lower each other's limit.
      check_status(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                        gpu.shared_bytes));
    }
    cudaLaunchAttribute cluster = {};
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {unsigned(shape.cluster_size), 1, 1};
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(shape.block_count, shape.group_count);
    config.blockDim = dim3(shape.thread_count);
    config.dynamicSmemBytes = shape.shared_bytes;
    config.stream = static_cast<cudaStream_t>(gpu.stream);
    config.attrs = &cluster;
    config.numAttrs = shape.cluster_size > 1;
    check_status(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

  // How many ways to split a sum, at most `limit`, for `block_count` to reach `occupancy` blocks on
  // each multiprocessor.
  int choose_split_count(int64_t block_count, int occupancy, int64_t limit) const {
    return std::clamp<int64_t>(int64_t{gpu.multiprocessor_count} * occupancy / block_count, 1,
                               limit);
  }
};

// Makes a device current for a scope.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check_status(cudaGetDevice(&previous_));
    check_status(cudaSetDevice(device));
  }

  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_;
};

}  // namespace kanext::cuda
