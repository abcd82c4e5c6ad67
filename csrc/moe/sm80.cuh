// The GEMM's Ampere mainloop, on groups. Bound by the tensor cores: 2 * m * n * k operations over all the groups.
#pragma once

#include "gemm/sm80.cuh"
#include "moe/epilogue.cuh"
#include "moe/scheduler.cuh"

namespace fastops::moe {

// Walks A along k, and looks up each row on the way. There are no registers to keep their places in.
template <typename T, Grouping kGrouping>
struct GatherStream {
  using Mainloop = gemm::Sm80<T>;
  static constexpr bool kByRows = kGrouping == Grouping::rows;
  using Tile = typename Mainloop::template Tile<!kByRows>;
  static constexpr int outers = kTileRows;  // A ragged tile takes the same code.

  const T* matrix;
  const int* tokens;
  uint32_t stride;
  int row, rows, col, cols;  // `row` or `col` moves along k.

  FASTOPS_DEVICE GatherStream(const gemm::Operand& a, const gemm::Work&, int64_t first, int64_t extent,
                              const int* tokens, const Span& span)
      : matrix(static_cast<const T*>(a.data)),
        tokens(tokens),
        stride(kByRows ? a.outer_stride : a.k_stride),
        row(span.begin),
        rows(span.end - span.begin),
        col(kByRows ? 0 : first),
        cols(extent - first) {}

  template <bool kWhole>
  FASTOPS_DEVICE void fetch(Tile& tile, int depth) {
    constexpr int kRowsPerPass = Mainloop::kThreads / Tile::kChunksPerRow;
    const int my_row = threadIdx.x / Tile::kChunksPerRow, my_col = threadIdx.x % Tile::kChunksPerRow * Tile::kChunk;
    const int live_rows = kByRows ? rows : depth;
    const int bytes = larger(smaller((kByRows ? depth : cols) - my_col, Tile::kChunk), 0) * sizeof(T);
    const T* source = matrix + (bytes ? col + my_col : 0);
#pragma unroll 4
    for (int pass = 0; pass < 8; ++pass) {
      const int r = my_row + pass * kRowsPerPass;
      const uint32_t token = r < live_rows ? source_row(tokens, row + r) : 0;
      ptx::copy_async(ptx::shared_address(tile.at(r, my_col)), source + uint64_t{token} * stride,
                      r < live_rows ? bytes : 0);
    }
    (kByRows ? col : row) += Mainloop::kDepth;
  }
};

template <typename T, Grouping kGrouping, bool kTransposeB>
__global__ void __launch_bounds__(gemm::Sm80<T>::kThreads, 2)
    grouped_sm80_kernel(const __grid_constant__ GroupedJob<kGrouping> job, const __grid_constant__ Gate gate,
                        const int* tokens, bool transposes_output, int stages) {
  if constexpr (ptx::kHasSm80 && sizeof(T) > 0) {  // Only a test that depends on T discards the body.
    constexpr bool kByRows = kGrouping == Grouping::rows;
    constexpr int kBuffers = 4;
    if constexpr (ptx::kCapability >= 90) stages = tile_shape(gemm::TileName::sm80).stages;
    float accumulators[4][32] = {};
    const GroupedWork mine = job.scheduler.work(blockIdx.x);
    if (kByRows && mine.span.begin == mine.span.end) return;
    gemm::Sm80<T>::template multiply<!kByRows, kTransposeB, GatherStream<T, kGrouping>>(
        accumulators, job_of_group<T>(job, mine.span), mine, stages, tokens, mine.span);
    __syncthreads();  // The epilogue reuses the stages.
    // The shuffle has the place worked out again, rather than kept in registers through the mainloop.
    const gemm::Work work = job.scheduler.work(__shfl_sync(kAllLanes, blockIdx.x, 0));
    const int warp = warp_index();
    const Strips at{work.matrix, work.m + warp / 2 * 64, work.n + warp % 2 * job.scheduler.tile_n / 2, 16};
    gemm::CopyPort<kBuffers> port{dynamic_shared<StagingPanel>() + warp * kBuffers, true};
    const gemm::Bias bias = job.scheduler.bias_of(job.p, work);
    gemm::BiasShare<64>(bias, job.p.epilogue.chain.is_gated, at.col, job.p.n).add_to(accumulators, bias);
    if constexpr (kByRows && is_half<T>) {
      if (gate.pass != GatePass::none) return gate_strips<T>(accumulators, job.p, gate, at, port);
    }
    store_strips<T, kGrouping>(accumulators, job.p, transposes_output, at, port);
  }
}

template <typename T, Grouping kGrouping, bool kTransposeB>
void launch_blocks(const Gpu& gpu, const GroupedTask& task) {
  const auto job = job_of<kGrouping>(task);
  const GroupedProblem& grouped = task.grouped;
  const Residency ring = gemm::sm80_residency(gpu);
  launch(grouped_sm80_kernel<T, kGrouping, kTransposeB>, gpu,
         {.blocks = job.scheduler.items(), .threads = gemm::Sm80<T>::kThreads, .shared_bytes = ring.block_bytes}, job,
         grouped.gate, grouped.tokens, grouped.transposes_output, ring.stages);
}

template <typename T>
void launch_sm80(const Gpu& gpu, const GroupedTask& task) {
  using enum Grouping;
  if (task.grouped.grouping == depth) return launch_blocks<T, depth, true>(gpu, task);
  (task.grouped.p.b.transposed ? launch_blocks<T, rows, true> : launch_blocks<T, rows, false>)(gpu, task);
}

}  // namespace fastops::moe
