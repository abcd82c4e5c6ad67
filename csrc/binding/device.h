// The part of a binding that depends on where kernels run.
#pragma once

#include <cuda_runtime_api.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>

#include "common/gpu.h"

// Opens the block in which a family registers its kernels. The schemas are defined in Python.
#define FASTOPS_KERNELS(library) STABLE_TORCH_LIBRARY_IMPL(fastops, CUDA, library)

namespace fastops {

// Makes a tensor's GPU the current one for as long as it lives.
class DeviceScope {
 public:
  explicit DeviceScope(const torch::stable::Tensor& tensor) {
    const int index = tensor.get_device_index();
    // A guard makes several calls into the driver, and the device is nearly always the current one.
    if (int current; cudaGetDevice(&current) != cudaSuccess || current != index) guard_.emplace(index);
    thread_local Gpu latest{.index = -1};
    if (index != latest.index) latest = describe(index);
    gpu_ = latest;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(gpu_.index, &gpu_.stream));
  }

  const Gpu& gpu() const { return gpu_; }

  bool holds(const torch::stable::Tensor& tensor) const {
    return tensor.is_cuda() && tensor.get_device_index() == gpu_.index;
  }

 protected:
  torch::stable::Tensor allocate(int64_t rank, const int64_t* sizes, const int64_t* strides, int32_t dtype) const {
    AtenTensorHandle handle;
    if (aoti_torch_empty_strided(rank, sizes, strides, dtype, aoti_torch_device_type_cuda(), gpu_.index, &handle) !=
        AOTI_TORCH_SUCCESS) {
      // The stable ABI gives only a status. Tools that shrink a batch look for these words.
      throw std::runtime_error("CUDA out of memory. fastops could not allocate an output or a workspace.");
    }
    return torch::stable::Tensor(handle);
  }

 private:
  static Gpu describe(int index) {
    const auto attribute = [&](cudaDeviceAttr name) {
      int value;
      STD_TORCH_CHECK(cudaDeviceGetAttribute(&value, name, index) == cudaSuccess, "cannot query the GPU");
      return value;
    };
    return {
        .index = index,
        .capability = 10 * attribute(cudaDevAttrComputeCapabilityMajor) + attribute(cudaDevAttrComputeCapabilityMinor),
        .multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
        .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor)};
  }

  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  Gpu gpu_;
};

}  // namespace fastops
