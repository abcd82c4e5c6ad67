#pragma once

#include "common/memory.cuh"
#include "common/upstream.h"

namespace fastops {

template <typename A>
FASTOPS_DEVICE A upstream_at(const Upstream& upstream, int64_t row) {
  A gradient = upstream.constant;
  if (upstream.grad) gradient *= read<A>(upstream.grad, row * upstream.stride);
  if (upstream.factor) gradient *= read<A>(upstream.factor, 0);
  return gradient;
}

}  // namespace fastops
