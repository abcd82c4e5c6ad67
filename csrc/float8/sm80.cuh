// FP8 on the GEMM's mma.sync mainloop, for Ada and Blackwell. Bound by the tensor cores: 2 * m * n * k operations.
#pragma once

#include "float8/epilogue.cuh"
#include "gemm/sm80.cuh"

namespace fastops {

// Two values, which lie in a tile and in a fragment where one 16-bit element would.
struct e4m3x2 : f16 {};

template <>
inline constexpr bool is_half<e4m3x2> = true;

template <>
FASTOPS_DEVICE void ptx::mma<e4m3x2>(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  mma_e4m3(d, a, b0, b1);
}

namespace float8 {

// Ada's sums are as short as Hopper's. Those of every stage are promoted, for which the tile needs eight warps.
constexpr int kStrips = 2;
template <typename T>
using Mainloop = gemm::Sm80<T, kStrips, std::is_same_v<T, e4m3x2>>;

// `second` is the product of the 16-bit pair, whose k may be 0.
template <typename T>
__global__ void __launch_bounds__(Mainloop<T>::kThreads, 1)
    float8_sm80_kernel(const __grid_constant__ gemm::Job job, const __grid_constant__ gemm::Job second,
                       const __grid_constant__ Scaling scaling, int stages) {
  if constexpr (ptx::kHasFloat8 && sizeof(T) > 0) {  // Only a test that depends on T discards the body.
    constexpr int kBuffers = 4;
    // The shuffle has the place worked out again, rather than kept in registers through a mainloop.
    const auto work_of = [](const gemm::Job& of) { return of.scheduler.work(__shfl_sync(kAllLanes, blockIdx.x, 0)); };
    const auto strips = [&] {
      const gemm::Work work = work_of(job);
      const int warp = warp_index();
      return gemm::Strips{work.matrix, work.m + warp / 2 * 16 * kStrips, work.n + warp % 2 * job.scheduler.tile_n / 2,
                          16};
    };
    float accumulators[kStrips][32] = {};
    Mainloop<e4m3x2>::multiply<false, false>(accumulators, job, work_of(job), stages);
    __syncthreads();  // What follows reuses the stages.
    apply_scales(accumulators, scaling, job.p, strips());
    if (second.p.k > 0) {
      Mainloop<T>::template multiply<false, false>(accumulators, second, work_of(second), stages);
      __syncthreads();
    }
    const gemm::Strips at = strips();
    const gemm::Epilogue& e = job.p.epilogue;
    gemm::CopyPort<kBuffers> port{dynamic_shared<gemm::StagingPanel>() + warp_index() * kBuffers, job.has_aligned_rows};
    gemm::BiasShare<64>(e.bias, e.chain.is_gated, at.col, job.p.n).add_to(accumulators, e.bias);
    finish_strips<T, gemm::TileName::sm80>(accumulators, scaling, job.p, at, port);
  }
}

template <typename T>
void launch_sm80(const Gpu& gpu, const gemm::Job& job, const Scaling& scaling) {
  gemm::Job first = job, second = job;
  second.p.k = 0;
  if (const gemm::Extension* pair = job.p.extension) {  // Such a product is not split.
    first.p.k = pair->first_k;
    second.p.k = pair->k, second.p.a = pair->a, second.p.b = pair->b, second.p.b_up = pair->b_up;
    for (gemm::Job* part : {&first, &second}) part->scheduler = {part->p, {gemm::TileName::sm80}};
  }
  const Residency ring = gemm::sm80_residency(gpu);
  launch(float8_sm80_kernel<T>, gpu,
         {.blocks = job.scheduler.items(), .threads = Mainloop<T>::kThreads, .shared_bytes = ring.block_bytes}, first,
         second, scaling, ring.stages);
}

}  // namespace float8
}  // namespace fastops
