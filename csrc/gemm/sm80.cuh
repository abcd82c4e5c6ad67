// The Ampere GEMM, on cp.async and mma.sync, for float16, bfloat16 and TF32.
//
// A block of four warps owns a 128x128 tile, 64x64 to a warp. Three stages take 96 KB, which consumer GPUs
// still have. Fragments are double-buffered, across stages too, so that the tensor cores never wait for
// shared memory. Bound by the tensor cores: 2 * m * n * k operations.
#pragma once

#include "common/runtime/launch.cuh"
#include "gemm/kernels.h"
#include "gemm/warp_epilogue.cuh"

namespace fastops::gemm {

template <typename T>
struct Sm80 {
  static constexpr int kSide = 128, kThreads = 128, kStages = shape_of(TileName::sm80).stages;
  static constexpr int kDepth = 128 / sizeof(T), kStep = kDepth / 4;
  static constexpr int kSharedBytes = kStages * 2 * kSide * kDepth * sizeof(T);

  template <bool kTransposed>
  using Tile = std::conditional_t<kTransposed, SharedTile<T, kDepth, kSide>, SharedTile<T, kSide, kDepth>>;

  template <bool kTransposed>
  static FASTOPS_DEVICE void fill(Tile<kTransposed>& tile, const T* start, const Operand& operand, int64_t k,
                                  int outers, int depth) {
    if constexpr (kTransposed) {
      tile.template fill_async<kThreads>(start + k * operand.k_stride, operand.k_stride, depth, outers);
    } else {
      tile.template fill_async<kThreads>(start + k, operand.outer_stride, outers, depth);
    }
  }

  template <bool kTransposeA, bool kTransposeB>
  static FASTOPS_DEVICE void multiply(float (&accumulators)[4][32], const Job& job, const Work& work) {
    struct Stage {
      Tile<kTransposeA> a;
      Tile<kTransposeB> b;
    };
    Stage* stages = dynamic_shared<Stage>();
    const Problem& p = job.p;
    // A gated tile has 64 rows of each weight, and a warp takes 32 of both.
    const bool gated = !kTransposeB && p.epilogue.fusion == Fusion::gate;
    const int warp = threadIdx.x / kWarpSize, warp_m = warp / 2 * 64;
    const int warp_n = warp % 2 * (gated ? 32 : 64), second_half = gated ? 64 : 32;

    const T *a = tile_start<T>(p.a, work, work.m), *b = tile_start<T>(p.b, work, work.n);
    const int rows = smaller(p.m - work.m, kSide), cols = smaller(p.n - work.n, kSide);
    const auto fetch = [&](int step, Stage& stage) FASTOPS_INLINE {
      if (step < work.k_end) {
        const int64_t k = int64_t{step} * kDepth;
        const int depth = smaller(p.k - k, kDepth);
        fill<kTransposeA>(stage.a, a, p.a, k, rows, depth);
        if constexpr (!kTransposeB) {
          if (gated) {
            stage.b.template fill_async<kThreads, 64>(b + k, p.b.outer_stride, cols, depth);
            stage.b.template fill_async<kThreads, 64>(tile_start<T>(p.b_up, work, work.n) + k,
                                                      p.b_up.outer_stride, cols, depth, 64);
          }
        }
        if (!gated) fill<kTransposeB>(stage.b, b, p.b, k, cols, depth);
      }
      ptx::commit_copies();
    };

    uint32_t a_fragments[2][4][4], b_fragments[2][4][4];
    const auto load_fragments = [&](const Stage& stage, int slice) {
    FASTOPS_UNROLL
      for (int i = 0; i < 4; ++i) {
        stage.a.template load_a<kTransposeA>(a_fragments[slice % 2][i], warp_m + 16 * i, slice * kStep);
        stage.b.template load_b<kTransposeB>(b_fragments[slice % 2][i], warp_n + i / 2 * second_half + i % 2 * 16, slice * kStep);
      }
    };

#pragma unroll 1
    for (int i = 0; i < kStages; ++i) fetch(work.k_begin + i, stages[i]);
    ptx::await_copies<kStages - 1>();
    __syncthreads();
    load_fragments(stages[0], 0);

    // The tiles of one row see the same A, so they take turns at summing it.
    int next_summed = kTransposeA && p.row_sums ? work.k_begin + work.column : -1;
    float row_sum = 0;
#pragma unroll 1
    for (int step = work.k_begin, current = 0; step < work.k_end; ++step) {
      if (kTransposeA && step == next_summed) {
#pragma unroll 8
        for (int k = 0; k < kDepth; ++k) row_sum += widen(*stages[current].a.at(k, threadIdx.x));
        next_summed += job.schedule.columns;
      }
      FASTOPS_UNROLL
      for (int slice = 0; slice < 4; ++slice) {
        Stage& spent = stages[current];
        if (slice == 3) {  // The stage's last fragments are in registers.
          ptx::await_copies<kStages - 2>();
          __syncthreads();
          current = current + 1 == kStages ? 0 : current + 1;
        }
        load_fragments(stages[current], (slice + 1) % 4);
        FASTOPS_UNROLL
        for (int i = 0; i < 4; ++i) {
          FASTOPS_UNROLL
          for (int j = 0; j < 8; ++j) {
            const uint32_t* pair = b_fragments[slice % 2][j / 2] + j % 2 * 2;
            ptx::mma<T>(accumulators[i] + 4 * j, a_fragments[slice % 2][i], pair[0], pair[1]);
          }
        }
        if (slice == 3) fetch(step + kStages, spent);
      }
    }
    if (kTransposeA && p.row_sums && threadIdx.x < rows) p.row_sums.as<float>()[work.share * p.m + work.m + threadIdx.x] = row_sum;
  }
};

template <typename T>
__global__ void __launch_bounds__(Sm80<T>::kThreads, 2) sm80_kernel(const __grid_constant__ Job job) {
  if constexpr (ptx::kHasSm80 && sizeof(T) > 0) {
    constexpr int kBuffers = 4;
    const Work work = job.schedule.work(blockIdx.x);
    float accumulators[4][32] = {};
    with_layout(job.p, [&](auto transpose_a, auto transpose_b) FASTOPS_INLINE {
      Sm80<T>::template multiply<transpose_a.value, transpose_b.value>(accumulators, job, work);
    });
    __syncthreads();  // The epilogue reuses the stages.
    const int warp = threadIdx.x / kWarpSize;
    const Strips strips{work.matrix, work.m + warp / 2 * 64, work.n + warp % 2 * job.schedule.tile_n / 2, 16};
    finish_strips<T, true, kBuffers>(accumulators, job.p, strips, dynamic_shared<char>() + warp * kBuffers * kStagingPanelBytes);
  }
}

template <typename T>
void launch_sm80(const Gpu& gpu, const Job& job) {
  launch(sm80_kernel<T>, gpu, {.blocks = job.schedule.items(), .threads = Sm80<T>::kThreads, .shared_bytes = Sm80<T>::kSharedBytes}, job);
}

}  // namespace fastops::gemm
