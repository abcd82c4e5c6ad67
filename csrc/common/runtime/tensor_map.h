// Encodes TMA descriptors. The driver's function is looked up at run time, so that nothing links libcuda.
#pragma once

#include <cuda.h>

#include "common/runtime/launch.cuh"
#include "common/tensor_box.h"

namespace fastops {

using TensorMap = CUtensorMap;

inline TensorMap make_tensor_map(const Gpu& gpu, const TensorBox& tensor) {
  static const auto encode = [] {
    void* function = nullptr;
    check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
               "finding cuTensorMapEncodeTiled");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();

  cuuint64_t sizes[4], byte_strides[3];
  for (int dim = 0; dim < 4; ++dim) sizes[dim] = tensor.sizes[dim];
  // The stride of a dimension of size 1 is never used, but must still be legal.
  for (int dim = 0; dim < 3; ++dim) byte_strides[dim] = sizes[dim + 1] == 1 ? 16 : 2 * tensor.strides[dim];
  cuuint32_t box[4] = {64}, steps[4] = {1};
  for (int dim = 0; dim < 3; ++dim) {  // The driver measures a box with the elements that it skips.
    steps[dim + 1] = tensor.steps[dim];
    box[dim + 1] = (dim == 0 ? tensor.box_rows : tensor.box_depths[dim - 1]) * tensor.steps[dim];
  }

  TensorMap map;
  const auto attempt = [&] {
    return encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(tensor.data), sizes, byte_strides, box,
                  steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = attempt();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {  // The first CUDA call of a new thread, such as autograd's.
    check_cuda(cudaSetDevice(gpu.index), "binding the device");
    status = attempt();
  }
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("fastops: encoding a TMA descriptor failed with code " + std::to_string(status));
  }
  return map;
}

}  // namespace fastops
