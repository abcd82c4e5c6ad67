// The Hopper GEMM's operands: what a stage holds, how TMA fills it, and the wgmmas that multiply it.
//
// A stage is 128 bytes deep in k, whatever the element type. The two blocks of a cluster lie one above the other, and
// each loads half of B for both. sm90.cuh takes any class with the public members of this one.
#pragma once

#include "common/shared_tile.cuh"
#include "common/wgmma_pipeline.cuh"
#include "gemm/layout.cuh"
#include "gemm/scheduler.h"

namespace fastops::gemm {

template <typename T, TileName kName>
class TmaOperands {
  static constexpr int kM = tile_shape(kName).m, kN = tile_shape(kName).n, kDepth = kPanelRowBytes / sizeof(T);
  static constexpr bool kCanTranspose = sizeof(T) == 2;  // wgmma takes other types only with k contiguous.

 public:
  using Output = T;  // unless the problem asks for float32
  static constexpr TileName kTile = kName;

  struct Stage {
    char a[kM * kPanelRowBytes], b[kN * kPanelRowBytes];
  };

  TmaOperands(const Gpu& gpu, const Problem& p) {
    const bool gated = p.epilogue.chain.is_gated;
    // TMA is slow at filling rows with zeros, so a thin operand loads only the rows it has. The rest of the stage keeps
    // stale values, which reach only outputs that are never stored.
    const int a_rows = p.a.transposed ? kM : smaller(p.m, kM);
    const int b_rows = p.b.transposed ? kN / 2 : smaller(p.n, kN / 2);
    const auto maps_of = [&](const auto& pair, int64_t k) {
      const TensorMap b = map_of(gpu, p, pair.b, p.n, k, b_rows);
      return Maps{map_of(gpu, p, pair.a, p.m, k, a_rows), {b, gated ? map_of(gpu, p, pair.b_up, p.n, k, b_rows) : b}};
    };
    const int64_t first_k = p.extension ? p.extension->first_k : p.k;
    maps_[0] = maps_of(p, first_k);
    if (p.extension) maps_[1] = maps_of(*p.extension, p.extension->k);
    first_stages_ = ceil_div(first_k, kDepth);
    b_boxes_ = p.b.transposed || gated || p.n > b_rows ? 2 : 1;
    stage_bytes_ = (a_rows + b_boxes_ * b_rows) * kPanelRowBytes;
  }

  FASTOPS_DEVICE void prefetch() const {
    ptx::prefetch(maps_[0].a), ptx::prefetch(maps_[0].b[0]), ptx::prefetch(maps_[0].b[1]);
  }

  // How many of the producer's warps read every stage, beside the consumers.
  static FASTOPS_DEVICE int reading_warps(const Problem& p) { return kCanTranspose && p.row_sums ? kM / 64 : 0; }

  // The whole life of the producer's warpgroup, of which this is the `warp`-th.
  template <typename Pipeline, typename AnyJob>
  FASTOPS_DEVICE void produce(Pipeline& pipeline, const AnyJob& job, int warp) const {
    if (warp == 0) {
      if (!ptx::elect_one()) return;
      with_layout<kCanTranspose>(job.p, [&](auto transpose_a, auto transpose_b) FASTOPS_INLINE {
        if (job.scheduler.cluster == 2) return load<transpose_a.value, transpose_b.value, true>(pipeline, job);
        load<transpose_a.value, transpose_b.value, false>(pipeline, job);
      });
    } else if (warp <= reading_warps(job.p)) {
      if constexpr (kCanTranspose) sum_rows(pipeline, job, warp - 1);
    }
  }

  // Leaves a tile's product in a consumer's accumulators: its strips of 64 rows, from the `first_strip`-th on.
  template <typename Consumer, int kStrips>
  FASTOPS_DEVICE void multiply(float (&accumulators)[kStrips][kN / 2], Consumer& consumer, const Problem& p,
                               const Work& work, int first_strip) const {
    with_layout<kCanTranspose>(p, [&]<typename TransposeA, typename TransposeB>(TransposeA, TransposeB) FASTOPS_INLINE {
      consumer.multiply(accumulators, work.stages(), [&](const Stage& stage, int, bool accumulate) FASTOPS_INLINE {
        multiply_stage<TransposeA::value, TransposeB::value>(accumulators, stage, first_strip, accumulate);
      });
    });
  }

  // Starts the wgmmas of one stage, however that was filled.
  template <bool kTransposeA, bool kTransposeB, int kStrips>
  static FASTOPS_DEVICE void multiply_stage(float (&accumulators)[kStrips][kN / 2], const Stage& stage, int first_strip,
                                            bool accumulate) {
    const PanelDescriptor<kTransposeA> a(stage.a + first_strip * kSquarePanelBytes);
    const PanelDescriptor<kTransposeB> b(stage.b);
    FASTOPS_UNROLL
    for (int k = 0; k < 4; ++k) {
      FASTOPS_UNROLL
      for (int s = 0; s < kStrips; ++s)
        ptx::wgmma<T, kN, kTransposeA, kTransposeB>(accumulators[s], a.at(k, s), b.at(k), k > 0 || accumulate);
    }
  }

 private:
  struct Maps {
    TensorMap a;
    TensorMap b[2];  // for the two halves of a tile's width: different weights if gated
  };

  static TensorMap map_of(const Gpu& gpu, const Problem& p, const Operand& operand, int64_t outer, int64_t k,
                          int box_rows) {
    const auto batch = [&](int dim) { return operand.batch_strides[dim] ? p.batch[dim] : 1; };
    const bool transposed = operand.transposed;
    return make_tensor_map(gpu, {.data = operand.data,
                                 .sizes = {transposed ? outer : k, transposed ? k : outer, batch(1), batch(0)},
                                 .strides = {transposed ? operand.k_stride : operand.outer_stride,
                                             operand.batch_strides[1], operand.batch_strides[0]},
                                 .box_rows = transposed ? kDepth : box_rows,
                                 .dtype = p.dtype,
                                 .rounds_to_tf32 = true});
  }

  // One thread is slow, and the time from a free stage to its load adds to memory's latency. So every choice is made
  // outside the loop. Of a pair, each block loads every other box of B.
  template <bool kTransposeA, bool kTransposeB, bool kPaired, typename Pipeline, typename AnyJob>
  FASTOPS_DEVICE void load(Pipeline& pipeline, const AnyJob& job) const {
    const Problem& p = job.p;
    const int rank = kPaired ? blockIdx.x % 2 : 0, box_step = p.epilogue.chain.is_gated ? 0 : kN / 2;
    const auto load_b = [](auto&&... box)
                            FASTOPS_INLINE { kPaired ? ptx::tma_load_to_pair(box...) : ptx::tma_load(box...); };
    typename Pipeline::Producer producer{pipeline, kPaired ? 2 : 1};
    job.scheduler.each_work([&](const Work& work) FASTOPS_INLINE {
      const auto batch_of = [&](const Operand& operand) {
        return [inner = operand.batch_strides[1] ? work.batch[1] : 0,
                outer = operand.batch_strides[0] ? work.batch[0] : 0](int col, int row) {
          return Coordinates{col, row, inner, outer};
        };
      };
      const auto in_a = batch_of(p.a), in_b = batch_of(p.b);
      const int m = work.m, n = work.n;
      _Pragma("unroll 1") for (int step = work.k_begin; step < work.k_end; ++step) {
        // Before the wait for a free stage, which hides it.
        const bool extends = step >= first_stages_;
        const Maps& maps = maps_[extends];
        const int k = (extends ? step - first_stages_ : step) * kDepth;
        producer.fill(stage_bytes_, [&](Stage& stage, ptx::Mbarrier& full) FASTOPS_INLINE {
          FASTOPS_UNROLL
          for (int i = 0; i < (kTransposeA ? kM / 64 : 1); ++i)
            ptx::tma_load(stage.a + i * kSquarePanelBytes, maps.a, kTransposeA ? in_a(m + 64 * i, k) : in_a(k, m),
                          full);
          constexpr int kBoxes = kTransposeB ? kN / 64 : 2;
          const int boxes = kTransposeB ? kBoxes : b_boxes_, first = kPaired && kBoxes % 2 ? rank ^ step % 2 : rank;
          FASTOPS_UNROLL
          for (int slot = 0; slot < kBoxes; slot += 1 + kPaired) {
            const int i = first + slot;
            if (i >= boxes) break;
            load_b(stage.b + i * int(sizeof(stage.b) / kBoxes), maps.b[kTransposeB ? 0 : i],
                   kTransposeB ? in_b(n + 64 * i, k) : in_b(k, n + i * box_step), full);
          }
        });
      }
    });
    producer.finish();
  }

  // Sums one panel of A over k, as it passes through the ring. The tiles that share the sums take turns, four k at a
  // time.
  template <typename Pipeline, typename AnyJob>
  static FASTOPS_DEVICE void sum_rows(Pipeline& pipeline, const AnyJob& job, int panel) {
    const int lane = threadIdx.x % kWarpSize, col = lane % 8 * 8;
    typename Pipeline::Reader reader{pipeline, job.scheduler.cluster};
    job.scheduler.each_work([&](const Work& work) FASTOPS_INLINE {
      const bool has_share = work.column < job.scheduler.summing_columns;
      Vec<float, 8> sums = {};
      const auto add_rows = [&](const auto& a, int k) { sums += load_aligned<8>(a.at(k + lane / 8, col)).unpack(); };
      for (int step = work.k_begin, k = has_share ? 4 * work.column : INT32_MAX; step < work.k_end; ++step, k -= 64) {
        reader.next([&](const Stage& stage) FASTOPS_INLINE {
          const auto& a = reinterpret_cast<const SharedTile<T, 64, kPanelCols>*>(stage.a)[panel];
          // Alone with the sums and one load at a time, a warp would take several times as long as the stage.
          if (tile_shape(kName).consumers < 3 && has_share && job.scheduler.summing_columns == 1) {
#pragma unroll 1
            for (; k < 64; k += 16) each_index<4>([&](int i) { add_rows(a, k + 4 * i); });
          }
#pragma unroll 1
          for (; k < 64; k += 4 * job.scheduler.summing_columns) add_rows(a, k);
        });
      }
      for (int distance : {8, 16})
        sums = sums.map([&](float part) { return part + __shfl_xor_sync(kAllLanes, part, distance); });
      const int64_t row = work.m + 64 * panel + col;
      if (lane >= 8 || !has_share) return;
      with_pointer<float>(job.p.row_sums,
                          [&](auto* out) { store(out + work.share * job.p.m + row, sums, smaller(job.p.m - row, 8)); });
    });
  }

  Maps maps_[2] = {};  // The second is the extension's.
  int first_stages_;
  int b_boxes_, stage_bytes_;  // Both are smaller for a thin operand.
};

}  // namespace fastops::gemm
