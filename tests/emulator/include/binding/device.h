// Binds the emulated kernels to CPU tensors.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <cstdio>
#include <cstring>

#include "common/gpu.h"

#define FASTOPS_KERNELS(library) STABLE_TORCH_LIBRARY_IMPL(fastops, CPU, library)

namespace fastops {

class DeviceScope {
 public:
  explicit DeviceScope(const torch::stable::Tensor&) {}

  // So small that persistent kernels loop on small inputs. FASTOPS_EMULATED_GPU=86,100 gives another capability than
  // Hopper's, and so many KB of shared memory.
  Gpu gpu() const {
    int capability = 90, kilobytes = 228;
    if (const char* given = std::getenv("FASTOPS_EMULATED_GPU")) std::sscanf(given, "%d,%d", &capability, &kilobytes);
    return {.capability = capability, .multiprocessors = 4, .shared_bytes = kilobytes * 1024};
  }

  bool holds(const torch::stable::Tensor& tensor) const { return tensor.is_cpu(); }

 protected:
  // Fresh memory holds NaN, so that an element which no kernel writes shows.
  torch::stable::Tensor allocate(int64_t rank, const int64_t* sizes, const int64_t* strides, int32_t dtype) const {
    AtenTensorHandle handle;
    TORCH_ERROR_CODE_CHECK(
        aoti_torch_empty_strided(rank, sizes, strides, dtype, aoti_torch_device_type_cpu(), -1, &handle));
    torch::stable::Tensor tensor(handle);
    int64_t bytes;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(handle, &bytes));
    if (bytes > 0) std::memset(tensor.data_ptr(), 0xff, bytes);
    return tensor;
  }
};

}  // namespace fastops
