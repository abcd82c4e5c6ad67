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

  const cuuint32_t element_bytes = size_of(tensor.dtype);
  const auto single = tensor.rounds_to_tf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  const CUtensorMapDataType type = tensor.dtype == DType::f32    ? single
                                   : tensor.dtype == DType::bf16 ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16
                                                                 : CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
  const int rank = tensor.outermost_size ? 5 : 4;
  cuuint64_t sizes[5], byte_strides[4];
  for (int dim = 0; dim < 5; ++dim) sizes[dim] = dim < 4 ? tensor.sizes[dim] : tensor.outermost_size;
  for (int dim = 0; dim < 4; ++dim) {  // The stride of a dimension of size 1 is never used, but must still be legal.
    const int64_t stride = dim < 3 ? tensor.strides[dim] : tensor.outermost_stride;
    byte_strides[dim] = sizes[dim + 1] == 1 ? 16 : element_bytes * stride;
  }
  cuuint32_t box[5] = {128 / element_bytes, 0, 0, 0, 1}, steps[5] = {1, 0, 0, 0, 1};
  for (int dim = 0; dim < 3; ++dim) {  // The driver measures a box with the elements that it skips.
    steps[dim + 1] = tensor.steps[dim];
    box[dim + 1] = (dim == 0 ? tensor.box_rows : tensor.box_depths[dim - 1]) * tensor.steps[dim];
  }

  TensorMap map;
  const auto attempt = [&] {
    return encode(&map, type, rank, const_cast<void*>(tensor.data), sizes, byte_strides, box, steps,
                  CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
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
