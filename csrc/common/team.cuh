// A team is the threads that own one row: those that share threadIdx.y, in one block or in every block of a cluster.
//
// blockDim.x is a power of two below 32, or a multiple of 32. In a cluster it is above 32, and blockDim.y is 1.
#pragma once

#include "common/ptx/sm90.cuh"
#include "common/reduce.cuh"
#include "common/runtime/launch.cuh"
#include "common/vec.cuh"

namespace fastops {

constexpr int kMaxTeamBlocks = 8, kMaxTeamThreads = 512;

// Lies at the start of dynamic shared memory. Reductions use the two halves in turn, so each needs one barrier: nobody
// can start the next but one before everybody has read this one.
template <typename A>
struct alignas(128) TeamScratch {
  A of_warp[2][kMaxTeamBlocks * kMaxTeamThreads / kWarpSize][2];
  ptx::Mbarrier arrived[2];
};

template <typename A>
class Team {
 public:
  // `blocks` is the size of the cluster, a power of two. Every thread of the cluster must come here.
  FASTOPS_DEVICE explicit Team(int blocks) : blocks_(ptx::kHasSm90 ? blocks : 1) {
    if constexpr (ptx::kHasSm90) {
      if (blocks_ == 1) return;
      if (threadIdx.x < 2) scratch().arrived[threadIdx.x].init(1);
      ptx::publish_barriers();
      ptx::sync_cluster();
    }
  }

  FASTOPS_DEVICE unsigned size() const { return blocks_ * blockDim.x; }
  FASTOPS_DEVICE unsigned member() const { return (blockIdx.x & (blocks_ - 1)) * blockDim.x + threadIdx.x; }

  // A cluster is one block, if there is nothing larger.
  FASTOPS_DEVICE unsigned cluster() const { return blockIdx.x >> (__ffs(blocks_) - 1); }
  FASTOPS_DEVICE unsigned clusters() const { return gridDim.x >> (__ffs(blocks_) - 1); }

  // Reduces one or two values at once, in a fixed order. The whole cluster must call it, and every member gets the
  // result.
  template <typename Op, int N>
  FASTOPS_DEVICE Vec<A, N> reduce(Vec<A, N> values) {
    if (blockDim.x < kWarpSize) return across_lanes<Op>(values, blockDim.x);
    values = across_lanes<Op>(values, kWarpSize);
    if (blockDim.x == kWarpSize) return values;

    const int warps = size() / kWarpSize;
    auto* of_warp = scratch().of_warp[round_ % 2] + threadIdx.y * warps;
    share(of_warp[member() / kWarpSize], values);
    ++round_;

    constexpr int kReaders = kMaxTeamThreads / kWarpSize;
    int warp = threadIdx.x % kReaders;
    values = Vec<A, N>::from([&](int i) { return warp < warps ? of_warp[warp][i] : Op::template identity<A>; });
    _Pragma("unroll 1") for (warp += kReaders; blocks_ > 1 && warp < warps; warp += kReaders) {
      values = Vec<A, N>::from([&](int i) { return Op{}(values[i], of_warp[warp][i]); });
    }
    return across_lanes<Op>(values, kReaders);
  }

 private:
  static FASTOPS_DEVICE TeamScratch<A>& scratch() { return *dynamic_shared<TeamScratch<A>>(); }

  template <typename Op, int N>
  static FASTOPS_DEVICE Vec<A, N> across_lanes(Vec<A, N> values, int lanes) {
    FASTOPS_UNROLL
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      if (distance < lanes) values = values.map([&](A v) { return Op{}(v, __shfl_xor_sync(kAllLanes, v, distance)); });
    }
    return values;
  }

  // Puts this warp's values at `place` in every block, and waits for those of the other warps. A block leaves only
  // when all that is meant for it has come, so nothing is ever sent to one that has exited.
  template <int N>
  FASTOPS_DEVICE void share(A* place, const Vec<A, N>& values) const {
    const int lane = threadIdx.x % kWarpSize;
    if (blocks_ == 1) {
      FASTOPS_UNROLL
      for (int i = 0; i < N; ++i) {
        if (lane == 0) place[i] = values[i];
      }
      __syncthreads();
    } else if constexpr (ptx::kHasSm90) {
      ptx::Mbarrier& arrived = scratch().arrived[round_ % 2];
      if (threadIdx.x == 0) arrived.arrive_expecting(size() / kWarpSize * N * sizeof(A));
      FASTOPS_UNROLL
      for (int i = 0; i < N; ++i) {
        if (lane < blocks_) ptx::send_to_block(lane, place + i, values[i], arrived);
      }
      arrived.wait(round_ / 2 % 2);
    }
  }

  int blocks_;
  unsigned round_ = 0;
};

}  // namespace fastops
