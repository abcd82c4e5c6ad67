#pragma once

#include "common/memory.cuh"
#include "loss/loss.h"

namespace fastops {

template <typename A>
FASTOPS_DEVICE A upstream(const Upstream& scale, int64_t row) {
  A product = scale.constant;
  if (scale.of_row) product *= read<A>(scale.of_row, row * scale.row_stride);
  if (scale.shared) product *= read<A>(scale.shared, 0);
  return product;
}

}  // namespace fastops
