// Index tensors, whose values cannot be checked on the host without a synchronisation.
#pragma once

#include <cassert>

#include "common/device.cuh"

namespace fastops {

FASTOPS_DEVICE int64_t read_index(Buffer indices, int64_t position) {
  return indices.dtype == DType::i64 ? indices.as<int64_t>()[position] : indices.as<int32_t>()[position];
}

// A bad value stops the kernel with a device-side assertion, as in PyTorch.
FASTOPS_DEVICE void check_index(int64_t index, int64_t size) {
  if (index >= 0 && index < size) return;
  assert(!"fastops: an index or a class label is out of range");
  __trap();  // Assertions may be compiled out.
}

}  // namespace fastops
