// The GEMM's Ampere mainloop on one triangle. Bound by the tensor cores: a little over n * n * k operations.
#include "gemm/sm80.cuh"
#include "symmetric/epilogue.cuh"

namespace fastops::symmetric {

using Mainloop = gemm::Sm80<f16>;

// Each layout has a kernel of its own, since together they would spill.
// The mainloop reads only the tile's shape from the job's own scheduler.
template <typename T, bool kTransposeA, bool kTransposeB>
__global__ void __launch_bounds__(Mainloop::kThreads, 2)
    symmetric_sm80_kernel(const __grid_constant__ gemm::Job job,
                          const __grid_constant__ gemm::TriangleScheduler triangle, Coefficients coefficients,
                          int stages) {
  if constexpr (ptx::kHasSm80 && sizeof(T) > 0) {  // Only a test that depends on T discards the body.
    constexpr int kBuffers = 4;
    if constexpr (ptx::kCapability >= 90) stages = tile_shape(gemm::TileName::sm80).stages;
    float accumulators[4][32] = {};
    gemm::Sm80<T>::template multiply<kTransposeA, kTransposeB>(accumulators, job, triangle.work(blockIdx.x), stages);
    __syncthreads();  // The epilogue reuses the stages.
    // The shuffle has the place worked out again, rather than kept in registers through the mainloop.
    const gemm::Work work = triangle.work(__shfl_sync(kAllLanes, blockIdx.x, 0));
    const int warp = warp_index();
    const gemm::Strips strips{work.matrix, work.m + warp / 2 * 64, work.n + warp % 2 * 64, 16};
    gemm::CopyPort<kBuffers> port{dynamic_shared<gemm::StagingPanel>() + warp * kBuffers, true};
    finish_strips(accumulators, job.p, triangle, coefficients, strips, port);
  }
}

void launch_sm80(const Gpu& gpu, const gemm::Problem& p, const Coefficients& coefficients) {
  const gemm::Plan plan{.tile = gemm::TileName::sm80};
  const gemm::TriangleScheduler triangle(p, plan);
  const Residency ring = gemm::sm80_residency(gpu);
  const decltype(&symmetric_sm80_kernel<f16, false, false>) kernels[2][2] = {
      {symmetric_sm80_kernel<f16, false, false>, symmetric_sm80_kernel<f16, false, true>},
      {symmetric_sm80_kernel<f16, true, false>, symmetric_sm80_kernel<f16, true, true>}};
  launch(kernels[p.a.transposed][p.b.transposed], gpu,
         {.blocks = triangle.items(), .threads = Mainloop::kThreads, .shared_bytes = ring.block_bytes},
         gemm::Job{p, {p, plan}, true}, triangle, coefficients, ring.stages);
}

}  // namespace fastops::symmetric
