// The Hopper GEMM: a persistent kernel on the wgmma pipeline, made of three parts.
//
// The scheduler says which tile is next, the operands load and multiply it, and the epilogue takes the accumulators.
// Bound by the tensor cores: 2 * m * n * k operations.
#pragma once

#include "gemm/kernels.h"
#include "gemm/steps/accumulate.h"
#include "gemm/tma_operands.cuh"
#include "gemm/warp_epilogue.cuh"

namespace fastops::gemm {

// Only for aligned rows.
struct OutputMaps {
  TensorMap maps[kMostOutputs] = {};

  template <typename AnyJob>
  OutputMaps(const Gpu& gpu, const AnyJob& job) {
    const Problem& p = job.p;
    for (int i = 0; i < kMostOutputs; ++i) {
      if (!job.has_aligned_rows || !p.epilogue.outputs[i]) continue;
      maps[i] = make_tensor_map(gpu, {.data = p.epilogue.outputs[i],
                                      .sizes = {p.n, p.m, p.matrices() * job.scheduler.splits, 1},
                                      .strides = {p.epilogue.stride, p.m * p.epilogue.stride, 0},
                                      .box_rows = 16,
                                      .dtype = p.epilogue.dtype});
    }
  }
};

template <typename Operands>
struct Sm90 {
  static constexpr TileShape kTile = tile_shape(Operands::kTile);
  static constexpr int kM = kTile.m, kN = kTile.n, kConsumers = kTile.consumers;
  static constexpr bool kPingPong = kTile.ping_pong, kHasAllSteps = kTile.has_all_steps;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroupSize;
  // A single consumer has registers enough. But unless it takes more, ptxas keeps the mainloop's descriptors out of the
  // uniform registers, and it takes more only under a bound that leaves it fewer.
  static constexpr int kThreadBound = larger(kThreads, 3 * kWarpgroupSize);
  static constexpr int kStrips = kPingPong ? kM / 64 : 1;
  static constexpr int kBuffers = kHasAllSteps ? 4 : kConsumers == 3 ? 1 : 2;
  static constexpr int kProducerRegisters = kConsumers == 3 ? 32 : 40, kConsumerRegisters = kConsumers == 3 ? 160 : 232;

  using Port = TmaPort<kBuffers>;
  using Pipeline =
      WgmmaPipeline<typename Operands::Stage, kTile.stages, StagingPanel[4 * kConsumers][kBuffers], kPingPong>;

  // The whole kernel. Each consumer warp adds the bias to its part of every tile, and calls
  // epilogue(accumulators, strips, port).
  template <typename Scheduler, typename Finish>
  static FASTOPS_DEVICE void run(const JobWith<Scheduler>& job, const Operands& operands, const OutputMaps& outputs,
                                 Finish epilogue) {
    const int warp = warp_index();
    if (threadIdx.x == 0) operands.prefetch();
    if (threadIdx.x == kWarpSize && job.has_aligned_rows) ptx::prefetch(outputs.maps[0]);
    int copying_threads = 0;  // Operands that TMA loads alone need not say so.
    if constexpr (requires { operands.copying_threads(); }) copying_threads = operands.copying_threads();
    Pipeline& pipeline = Pipeline::start(4 * (kPingPong ? 1 : kConsumers) + operands.reading_warps(job.p),
                                         job.scheduler.cluster, copying_threads);
    job.is_independent ? ptx::admit_next_kernel() : ptx::await_previous_kernel();

    if (warp >= 4 * kConsumers) {
      ptx::shrink_registers<kProducerRegisters>();
      return operands.produce(pipeline, job, warp % 4);
    }
    ptx::grow_registers<kConsumerRegisters>();
    Port port{{pipeline.staging[warp], job.has_aligned_rows}, outputs.maps};
    typename Pipeline::Consumer consumer{pipeline, job.scheduler.cluster, warp / 4};
    job.scheduler.each_work([&](const Work& work) FASTOPS_INLINE {
      if (!consumer.claim(work.stages())) return;
      const Strips strips{work.matrix, work.m + 16 * (kPingPong ? warp % 4 : warp), work.n, 64};
      const BiasShare<kN> bias(job.scheduler.bias_of(job.p, work), kHasAllSteps && job.p.epilogue.chain.is_gated,
                               work.n, job.p.n);
      float accumulators[kStrips][kN / 2];
      operands.multiply(accumulators, consumer, job.p, work, kPingPong ? 0 : consumer.index);
      bias.add_to(accumulators, job.p.epilogue.bias);
      epilogue(accumulators, strips, port);
    });
    port.template reclaim<0>();  // Shared memory must outlive the stores that read it.
    // The next kernel waits only for this one, which therefore must not end before the previous one. One block is
    // enough for that, and the others free their multiprocessors.
    if (job.is_independent && blockIdx.x == 0) ptx::await_previous_kernel();
  }

  // With the problem's chain of steps as the epilogue.
  template <typename Scheduler>
  static FASTOPS_DEVICE void run(const JobWith<Scheduler>& job, const Operands& operands, const OutputMaps& outputs) {
    run(job, operands, outputs, [&](auto& accumulators, const Strips& at, Port& port) FASTOPS_INLINE {
      finish_strips<typename Operands::Output, Operands::kTile>(accumulators, job.p, at, port);
    });
  }

  template <typename Scheduler>
  static LaunchShape launch_shape(const Gpu& gpu, const Scheduler& scheduler) {
    return {.blocks = smaller(scheduler.items(), gpu.multiprocessors / scheduler.cluster) * scheduler.cluster,
            .threads = kThreads,
            .shared_bytes = sizeof(Pipeline),
            .cluster = scheduler.cluster,
            .starts_early = true};
  }
};

template <typename Operands, typename Scheduler>
__global__ void __launch_bounds__(Sm90<Operands>::kThreadBound, 1)
    sm90_kernel(const __grid_constant__ JobWith<Scheduler> job, const __grid_constant__ Operands operands,
                const __grid_constant__ OutputMaps outputs) {
  if constexpr (ptx::kHasSm90 && sizeof(Operands) > 0) {  // Only a test that depends on a type discards the body.
    Sm90<Operands>::run(job, operands, outputs);
  }
}

template <typename Operands, typename Scheduler>
void launch_sm90_with(const Gpu& gpu, JobWith<Scheduler> job, const Operands& operands) {
  if (job.has_aligned_rows) leave_accumulation_to_stores(job.p.epilogue, job.p.dtype);
  launch(sm90_kernel<Operands, Scheduler>, gpu, Sm90<Operands>::launch_shape(gpu, job.scheduler), job, operands,
         OutputMaps(gpu, job));
}

template <typename T, TileName kName>
void launch_sm90(const Gpu& gpu, const Job& job) {
  launch_sm90_with(gpu, job, TmaOperands<T, kName>(gpu, job.p));
}

}  // namespace fastops::gemm
