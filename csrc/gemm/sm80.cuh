// The Ampere GEMM, on cp.async and mma.sync, for float16, bfloat16 and TF32.
//
// A block of four warps owns a 128x128 tile, 64x64 to a warp. Its ring has two or three stages of 32 KB, as suits the
// card. Fragments are double-buffered, across stages too, so that the tensor cores never wait for shared memory. Bound
// by the tensor cores: 2 * m * n * k operations.
#pragma once

#include "common/ptx/architecture.cuh"
#include "common/runtime/launch.cuh"
#include "gemm/kernels.h"
#include "gemm/layout.cuh"
#include "gemm/warp_epilogue.cuh"

namespace fastops::gemm {

// With two strips of 16 rows to a warp, eight warps share the tile, and have registers to spare. kPromotes
// spends them on summing each stage apart, for an instruction whose own sums are short.
template <typename T, int kStrips = 4, bool kPromotes = false>
struct Sm80 {
  static constexpr int kSide = 128, kThreads = 512 / kStrips;
  static constexpr int kDepth = 128 / sizeof(T), kStep = kDepth / 4;

  template <bool kTransposed>
  using Tile = std::conditional_t<kTransposed, SharedTile<T, kDepth, kSide>, SharedTile<T, kSide, kDepth>>;

  // Walks kCount of an operand's rows along k.
  template <bool kTransposed, int kCount = kSide>
  struct Stream {
    const T* next;
    int64_t stride;
    int outers;

    FASTOPS_DEVICE Stream(const Operand& operand, const Work& work, int64_t first, int64_t extent)
        : next(tile_start<T>(operand, work, first) + int64_t{work.k_begin} * kDepth * operand.k_stride),
          stride(kTransposed ? operand.k_stride : operand.outer_stride),
          outers(smaller(extent - first, kCount)) {}

    template <bool kWhole>
    FASTOPS_DEVICE void fetch(Tile<kTransposed>& tile, int depth, int first_row = 0) {
      if constexpr (kTransposed) {
        tile.template fill_async<kThreads>(next, stride, depth, kWhole ? kCount : outers);
      } else {
        tile.template fill_async<kThreads, kCount>(next, stride, kWhole ? kCount : outers, depth, first_row);
      }
      next += kTransposed ? kDepth * stride : kDepth;
    }
  };

  // A may come by another stream, which then takes `arguments` after the usual ones.
  template <bool kTransposeA, bool kTransposeB, typename StreamA = Stream<kTransposeA>, typename AnyJob>
  static FASTOPS_DEVICE void multiply(float (&accumulators)[kStrips][32], const AnyJob& job, const Work& work,
                                      int stage_count, auto... arguments) {
    struct Stage {
      Tile<kTransposeA> a;
      Tile<kTransposeB> b;
    };
    double* row_sums = dynamic_shared<double>();
    Stage* stages = reinterpret_cast<Stage*>(row_sums + kSide);
    const Problem& p = job.p;
    // A gated tile has 64 rows of each weight, and a warp takes 32 of both.
    const bool gated = !kTransposeB && p.epilogue.chain.is_gated;
    const int warp = warp_index(), warp_m = warp / 2 * 16 * kStrips;
    const int warp_n = warp % 2 * (gated ? 32 : 64), second_half = gated ? 64 : 32;

    StreamA a(p.a, work, work.m, p.m, arguments...);
    Stream<kTransposeB, kTransposeB ? kSide : 64> b(p.b, work, work.n, p.n);
    Stream<false, 64> b_second(gated ? p.b_up : p.b, work, gated ? work.n : work.n + 64, p.n);
    b_second.stride = b.stride;  // Equal anyway. Saying so spares two registers.
    const auto fetch = [&](auto whole, int step, Stage& stage) FASTOPS_INLINE {
      if (whole || step < work.k_end) {
        const int depth = whole ? kDepth : smaller(p.k - int64_t{step} * kDepth, kDepth);
        a.template fetch<whole.value>(stage.a, depth);
        b.template fetch<whole.value>(stage.b, depth);
        if constexpr (!kTransposeB) b_second.template fetch<whole.value>(stage.b, depth, 64);
      }
      ptx::commit_copies();
    };

    uint32_t a_fragments[2][kStrips][4], b_fragments[2][4][4];
    const auto load_fragments = [&](const Stage& stage, int slice) {
      FASTOPS_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (i < kStrips)
          stage.a.template load_a<kTransposeA>(a_fragments[slice % 2][i], warp_m + 16 * i, slice * kStep);
        stage.b.template load_b<kTransposeB>(b_fragments[slice % 2][i], warp_n + i / 2 * second_half + i % 2 * 16,
                                             slice * kStep);
      }
    };

#pragma unroll 1
    for (int i = 0; i < stage_count; ++i) fetch(Constant<false>{}, work.k_begin + i, stages[i]);
    stage_count == 2 ? ptx::await_copies<1>() : ptx::await_copies<2>();
    __syncthreads();
    load_fragments(stages[0], 0);

    // The tiles that share the row sums take turns, a stage at a time.
    const bool sums_rows = kTransposeA && p.row_sums && work.column < job.scheduler.summing_columns;
    int next_summed = sums_rows ? work.k_begin + work.column : -1;
    static_assert(kThreads == kSide || !kTransposeA);
    double& row_sum = row_sums[threadIdx.x];  // There is no register for it.
    if (kThreads == kSide) row_sum = 0;
    int step = work.k_begin, current = 0;
    const auto run_stage = [&](auto whole) FASTOPS_INLINE {
      if (kTransposeA && step == next_summed) {
        float stage_sum = 0;
#pragma unroll 8
        for (int k = 0; k < kDepth; ++k) stage_sum += widen(*stages[current].a.at(k, threadIdx.x));
        row_sum += stage_sum;
        next_summed += job.scheduler.summing_columns;
      }
      float of_stage[kStrips][32] = {};
      auto& sums = kPromotes ? of_stage : accumulators;
      FASTOPS_UNROLL
      for (int slice = 0; slice < 4; ++slice) {
        Stage& spent = stages[current];
        if (slice == 3) {  // The stage's last fragments are in registers.
          if (stage_count == 2) ptx::await_copies<0>();
          ptx::await_copies<1>();
          __syncthreads();
          current = current + 1 == stage_count ? 0 : current + 1;
        }
        load_fragments(stages[current], (slice + 1) % 4);
        FASTOPS_UNROLL
        for (int i = 0; i < kStrips; ++i) {
          FASTOPS_UNROLL
          for (int j = 0; j < 8; ++j) {
            const uint32_t* pair = b_fragments[slice % 2][j / 2] + j % 2 * 2;
            ptx::mma<T>(sums[i] + 4 * j, a_fragments[slice % 2][i], pair[0], pair[1]);
          }
        }
        if (slice == 3) fetch(whole, step + stage_count, spent);
      }
      if constexpr (kPromotes)
        each_index<kStrips * 32>([&](int i) { accumulators[i / 32][i % 32] += of_stage[i / 32][i % 32]; });
    };
    // While nothing that is fetched is ragged, a stage has no branch, so its copies interleave with its products.
    const bool is_interior = a.outers == kSide && work.n + job.scheduler.tile_n <= p.n;
    const int whole_end = is_interior ? smaller(p.k / kDepth, work.k_end) - stage_count : 0;
#pragma unroll 1
    for (; step < whole_end; ++step) run_stage(Constant<true>{});
#pragma unroll 1
    for (; step < work.k_end; ++step) run_stage(Constant<false>{});

    if (kTransposeA && next_summed >= 0 && static_cast<int>(threadIdx.x) < a.outers) {
      write<float>(p.row_sums, work.share * p.m + work.m + threadIdx.x, row_sum);
    }
  }
};

template <typename T>
__global__ void __launch_bounds__(Sm80<T>::kThreads, 2) sm80_kernel(const __grid_constant__ Job job, int stages) {
  if constexpr (ptx::kHasSm80 && sizeof(T) > 0) {  // Only a test that depends on T discards the body.
    constexpr int kBuffers = 4;
    // From Hopper on the ring is always whole, and there a count that is not a constant would spill.
    if constexpr (ptx::kCapability >= 90) stages = tile_shape(TileName::sm80).stages;
    float accumulators[4][32] = {};
    with_layout(job.p, [&](auto transpose_a, auto transpose_b) FASTOPS_INLINE {
      Sm80<T>::template multiply<transpose_a.value, transpose_b.value>(accumulators, job,
                                                                       job.scheduler.work(blockIdx.x), stages);
    });
    __syncthreads();  // The epilogue reuses the stages.
    // The shuffle has the place worked out again, rather than kept in registers through the mainloop.
    const Work work = job.scheduler.work(__shfl_sync(kAllLanes, blockIdx.x, 0));
    const int warp = warp_index();
    const Strips strips{work.matrix, work.m + warp / 2 * 64, work.n + warp % 2 * job.scheduler.tile_n / 2, 16};
    CopyPort<kBuffers> port{dynamic_shared<StagingPanel>() + warp * kBuffers, job.has_aligned_rows};
    const Epilogue& e = job.p.epilogue;
    BiasShare<64>(e.bias, e.chain.is_gated, strips.col, job.p.n).add_to(accumulators, e.bias);
    finish_strips<T, TileName::sm80>(accumulators, job.p, strips, port);
  }
}

template <typename T>
void launch_sm80(const Gpu& gpu, const Job& job) {
  const Residency ring = sm80_residency(gpu);
  launch(sm80_kernel<T>, gpu,
         {.blocks = job.scheduler.items(), .threads = Sm80<T>::kThreads, .shared_bytes = ring.block_bytes}, job,
         ring.stages);
}

}  // namespace fastops::gemm
