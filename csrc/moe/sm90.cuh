// The GEMM's Hopper kernel, on groups. Bound by the tensor cores: 2 * m * n * k operations over all the groups.
#pragma once

#include "gemm/sm90.cuh"
#include "moe/epilogue.cuh"
#include "moe/operands.cuh"

namespace fastops::moe {

template <typename Operands, Grouping kGrouping>
__global__ void __launch_bounds__(gemm::Sm90<Operands>::kThreadBound, 1)
    grouped_sm90_kernel(const __grid_constant__ GroupedJob<kGrouping> job, const __grid_constant__ Operands operands,
                        const __grid_constant__ gemm::OutputMaps outputs, bool transposes_output) {
  if constexpr (ptx::kHasSm90 && sizeof(Operands) > 0) {  // Only a test that depends on a type discards the body.
    gemm::Sm90<Operands>::run(
        job, operands, outputs, [&](auto& accumulators, const Strips& at, auto& port) FASTOPS_INLINE {
          store_strips<typename Operands::Output, kGrouping>(accumulators, job.p, transposes_output, at, port);
        });
  }
}

template <typename Operands>
__global__ void __launch_bounds__(gemm::Sm90<Operands>::kThreadBound, 1)
    gated_sm90_kernel(const __grid_constant__ GroupedJob<Grouping::rows> job, const __grid_constant__ Operands operands,
                      const __grid_constant__ gemm::OutputMaps outputs, const __grid_constant__ Gate gate) {
  if constexpr (ptx::kHasSm90 && sizeof(Operands) > 0) {
    gemm::Sm90<Operands>::run(job, operands, outputs,
                              [&](auto& accumulators, const Strips& at, auto& port) FASTOPS_INLINE {
                                gate_strips<typename Operands::Output>(accumulators, job.p, gate, at, port);
                              });
  }
}

template <typename T, gemm::TileName kTile, Grouping kGrouping>
void launch_tiles(const Gpu& gpu, const GroupedTask& task) {
  using Operands = GroupedOperands<T, kTile, kGrouping>;
  const GroupedProblem& grouped = task.grouped;
  auto job = job_of<kGrouping>(task);
  const bool is_gated = grouped.gate.pass != GatePass::none;
  job.has_aligned_rows = !is_gated && !grouped.transposes_output;  // Only then does TMA store.
  const auto start = [&](auto kernel, const auto& last) {
    launch(kernel, gpu, gemm::Sm90<Operands>::launch_shape(gpu, job.scheduler), job, Operands(gpu, grouped),
           gemm::OutputMaps(gpu, job), last);
  };
  if constexpr (kTile == gemm::TileName::ping_pong && kGrouping == Grouping::rows) {
    if (is_gated) return start(gated_sm90_kernel<Operands>, grouped.gate);
  }
  start(grouped_sm90_kernel<Operands, kGrouping>, grouped.transposes_output);
}

template <typename T>
void launch_sm90(const Gpu& gpu, const GroupedTask& task) {
  using enum gemm::TileName;
  const bool is_wide = task.plan.tile == wide;
  if (task.grouped.grouping == Grouping::rows)
    return (is_wide ? launch_tiles<T, wide, Grouping::rows> : launch_tiles<T, ping_pong, Grouping::rows>)(gpu, task);
  (is_wide ? launch_tiles<T, wide, Grouping::depth> : launch_tiles<T, ping_pong, Grouping::depth>)(gpu, task);
}

}  // namespace fastops::moe
