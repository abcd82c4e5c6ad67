// Reductions across threads. Every thread receives the result, and the order of operations is fixed.
#pragma once

#include "common/math.cuh"

namespace fastops {

struct Sum {
  template <typename A>
  FASTOPS_DEVICE A operator()(A a, A b) const {
    return a + b;
  }
  template <typename A>
  static constexpr A identity = 0;
};

struct Max {
  template <typename A>
  FASTOPS_DEVICE A operator()(A a, A b) const {
    return fmax(a, b);
  }
  template <typename A>
  static constexpr A identity = -kInfinity<A>;
};

// Unlike Max, lets NaN win.
struct MaxOrNan : Max {
  template <typename A>
  FASTOPS_DEVICE A operator()(A a, A b) const {
    return a > b || a != a ? a : b;
  }
};

// Over aligned groups of `lanes` lanes, a power of two. The whole warp must call it.
template <typename Op, typename A>
FASTOPS_DEVICE A reduce_lanes(A value, int lanes = kWarpSize) {
  FASTOPS_UNROLL
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    if (distance < lanes) value = Op{}(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Over the threads that share threadIdx.y. blockDim.x is a power of two below 32, or a multiple of 32. The whole block
// must call it.
template <typename Op, typename A>
FASTOPS_DEVICE A reduce_thread_row(A value) {
  value = reduce_lanes<Op>(value, blockDim.x);
  if (blockDim.x <= kWarpSize) return value;

  __shared__ A of_warp[kWarpSize];
  const unsigned warps = blockDim.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  A* of_this_row = of_warp + threadIdx.y * warps;
  __syncthreads();  // The previous reduction may still be reading.
  if (lane == 0) of_this_row[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return reduce_lanes<Op>(lane < warps ? of_this_row[lane] : Op::template identity<A>);
}

// Sums over the threads that share threadIdx.x; those with threadIdx.y == 0 receive the result. blockDim.y is a power
// of two, and the whole block must call it.
template <int kMaxThreads, typename Value>
FASTOPS_DEVICE Value sum_thread_column(Value value) {
  __shared__ Value of_thread[kMaxThreads];
  Value* mine = of_thread + threadIdx.y * blockDim.x + threadIdx.x;
  for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
    if (threadIdx.y >= half && threadIdx.y < 2 * half) *mine = value;
    __syncthreads();
    if (threadIdx.y < half) value += mine[half * blockDim.x];
  }
  __syncthreads();  // The next call overwrites what the last round reads.
  return value;
}

}  // namespace fastops
