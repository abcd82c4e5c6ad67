// The one way to start a kernel, and the other calls into the CUDA runtime. Every status is checked.
#pragma once

#include <set>
#include <stdexcept>
#include <string>

#include "common/device.cuh"
#include "common/gpu.h"
#include "common/launch_shape.h"

namespace fastops {

inline void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the error would surface again in somebody else's op.
  throw std::runtime_error(std::string("fastops: ") + action + " failed: " + cudaGetErrorString(status));
}

// Once for each kernel and device, since it takes nearly as long as a launch.
inline void allow_all_shared_memory(const void* kernel, int device) {
  thread_local std::set<std::pair<const void*, int>> allowed;
  if (allowed.contains({kernel, device})) return;
  cudaFuncAttributes attributes;
  int most;
  check_cuda(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  check_cuda(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, device), "querying the GPU");
  check_cuda(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most - attributes.sharedSizeBytes),
      "reserving shared memory");
  allowed.insert({kernel, device});
}

// An empty grid launches nothing.
template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), const Gpu& gpu, const LaunchShape& shape, const Arguments&... arguments) {
  if (shape.blocks == 0) return;
  if (shape.blocks > INT32_MAX) throw std::length_error("fastops: the problem needs more than 2^31 blocks");
  if (shape.shared_bytes > 48 * 1024) allow_all_shared_memory(reinterpret_cast<const void*>(kernel), gpu.index);
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config{};
  config.attrs = attributes;
  if (shape.cluster > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  }
  if (shape.starts_early && gpu.capability >= 90) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  config.gridDim = dim3(shape.blocks);
  config.blockDim = dim3(shape.threads, shape.thread_rows);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = static_cast<cudaStream_t>(gpu.stream);
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...), "a kernel launch");
}

inline void fill_zero(const Gpu& gpu, void* data, int64_t bytes) {
  if (bytes > 0) check_cuda(cudaMemsetAsync(data, 0, bytes, static_cast<cudaStream_t>(gpu.stream)), "a memset");
}

// The block's dynamic shared memory, aligned for swizzled tiles.
template <typename T>
FASTOPS_DEVICE T* dynamic_shared() {
  extern __shared__ __align__(1024) unsigned char dynamic_bytes[];
  return reinterpret_cast<T*>(dynamic_bytes);
}

}  // namespace fastops
