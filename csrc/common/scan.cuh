// Running sums across a warp.
#pragma once

#include "common/device.cuh"

namespace fastops {

template <typename A>
struct Scanned {
  A before;  // the sum over the lanes below this one
  A total;
};

// The whole warp must call it. Nothing is subtracted, so a huge or infinite value leaves the lanes below it exact.
template <typename A>
FASTOPS_DEVICE Scanned<A> scan_lanes(A value) {
  const int lane = threadIdx.x % kWarpSize;
  const auto from_below = [&](int distance) {
    const A theirs = __shfl_sync(kAllLanes, value, (lane - distance) & (kWarpSize - 1));
    return lane >= distance ? theirs : A(0);
  };
  FASTOPS_UNROLL
  for (int distance = 1; distance < kWarpSize; distance *= 2) value += from_below(distance);
  return {from_below(1), __shfl_sync(kAllLanes, value, kWarpSize - 1)};
}

}  // namespace fastops
