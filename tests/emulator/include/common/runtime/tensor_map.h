#pragma once

#include "common/runtime/launch.cuh"
#include "common/tensor_box.h"

namespace fastops {

using TensorMap = TensorBox;

// Refuses what the driver refuses.
inline TensorMap make_tensor_map(const Gpu&, const TensorBox& tensor) {
  bool legal = reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0;
  for (int dim = 0; dim < 3; ++dim) {
    const int side = dim == 0 ? tensor.box_rows : tensor.box_depths[dim - 1];
    legal &= tensor.steps[dim] <= 8 && side * tensor.steps[dim] <= 256;
  }
  for (int dim = 0; dim < 4; ++dim) {
    legal &= tensor.sizes[dim] > 0 &&
             (dim == 0 || tensor.sizes[dim] == 1 || tensor.strides[dim - 1] * size_of(tensor.dtype) % 16 == 0);
  }
  legal &= tensor.outermost_size <= 1 || tensor.outermost_stride * size_of(tensor.dtype) % 16 == 0;
  if (!legal) throw std::runtime_error("emulator: illegal TMA descriptor");
  return tensor;
}

}  // namespace fastops
