// Two small products in one launch, such as a layer's dgrad and wgrad. The host takes longer to launch one than the GPU
// to compute it.
#pragma once

#include "gemm/sm90.cuh"

namespace fastops::gemm {

// One tile for each block from `first_block` on.
struct SingleWaveScheduler : DenseScheduler {
  uint32_t first_block;

  template <typename Visit>
  FASTOPS_DEVICE void each_work(Visit&& visit) const {
    visit(work(blockIdx.x - first_block));
  }
};

template <typename Operands>
struct ProductPair {
  struct Member {
    Operands operands;
    OutputMaps outputs;
    JobWith<SingleWaveScheduler> job;

    Member(const Gpu& gpu, const Job& given, uint32_t first_block)
        : operands(gpu, given.p),
          outputs(gpu, given),
          job{given.p, {given.scheduler, first_block}, given.has_aligned_rows} {
      if (job.has_aligned_rows) leave_accumulation_to_stores(job.p.epilogue, job.p.dtype);
    }
  };
  Member members[2];
};

template <typename Operands>
__global__ void __launch_bounds__(Sm90<Operands>::kThreadBound, 1)
    sm90_pair_kernel(const __grid_constant__ ProductPair<Operands> pair) {
  if constexpr (ptx::kHasSm90 && sizeof(Operands) > 0) {
    const auto& mine = pair.members[blockIdx.x >= pair.members[1].job.scheduler.first_block];
    Sm90<Operands>::run(mine.job, mine.operands, mine.outputs);
  }
}

template <typename T>
void launch_sm90_pair(const Gpu& gpu, const Job& first, const Job& second) {
  using Operands = TmaOperands<T, kPairedTile>;
  static_assert(sizeof(ProductPair<Operands>) <= 4096, "older drivers take no more as a kernel's arguments");
  const uint32_t first_blocks = first.scheduler.items();
  LaunchShape shape = Sm90<Operands>::launch_shape(gpu, first.scheduler);
  shape.blocks = first_blocks + second.scheduler.items();
  launch(sm90_pair_kernel<Operands>, gpu, shape, ProductPair<Operands>{{{gpu, first, 0}, {gpu, second, first_blocks}}});
}

}  // namespace fastops::gemm
