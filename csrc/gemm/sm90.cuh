// The Hopper GEMM: persistent, warp-specialised, on TMA and wgmma.
//
// One thread streams tiles of A and B into a ring of stages, running ahead across work items. Consumer warpgroups
// multiply. They either share each tile, 64 rows each, or play ping-pong: they own alternate tiles and take turns on
// the tensor cores, so that one's epilogue hides under the other's mainloop. The two blocks of a cluster lie one above
// the other, and each loads half of B for both. Bound by the tensor cores: 2 * m * n * k operations.
#pragma once

#include "common/pipeline.cuh"
#include "gemm/kernels.h"
#include "gemm/layout.cuh"
#include "gemm/warp_epilogue.cuh"

namespace fastops::gemm {

struct TensorMaps {
  TensorMap a;
  TensorMap b[2];  // for the two halves of a tile's width: different weights if gated
  TensorMap outputs[3];
  int b_boxes, stage_bytes;  // Both are smaller for a thin operand.
};

template <typename T, TileName kName>
struct Sm90 {
  static constexpr TileShape kTile = shape_of(kName);
  static constexpr int kM = kTile.m, kN = kTile.n, kStages = kTile.stages, kConsumers = kTile.consumers;
  static constexpr bool kPingPong = kTile.ping_pong, kFusesAll = kTile.fuses_all;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroupSize;
  static constexpr int kStrips = kPingPong ? kM / 64 : 1;
  static constexpr int kBuffers = kFusesAll ? 4 : kConsumers == 3 ? 1 : 2;
  static constexpr int kProducerRegisters = kConsumers == 3 ? 32 : 40, kConsumerRegisters = kConsumers == 3 ? 160 : 232;

  struct Stage {
    char a[kM * kPanelRowBytes], b[kN * kPanelRowBytes];
  };
  struct Shared {
    Stage stages[kStages];
    StagingPanel staging[4 * kConsumers][kBuffers];
    Ring<kStages> ring;
    ptx::Mbarrier turn[2];
  };
  using Cursor = RingCursor<kStages>;
  using Accumulators = float[kStrips][kN / 2];

  template <typename Visit>
  static FASTOPS_DEVICE void each_work(const Schedule& schedule, Visit&& visit) {
    const int shift = schedule.cluster - 1;
    for (uint32_t item = blockIdx.x >> shift; item < schedule.count; item += gridDim.x >> shift) {
      visit(schedule.work(item, blockIdx.x & shift));
    }
  }

  // One thread is slow, and the time from a free stage to its load adds to memory's latency. So every choice is made
  // outside the loop. Of a pair, each block loads every other box of B.
  template <bool kTransposeA, bool kTransposeB, bool kPaired>
  static FASTOPS_DEVICE void produce(Shared& shared, const Job& job, const TensorMaps& maps) {
    const Problem& p = job.p;
    const int rank = kPaired ? blockIdx.x % 2 : 0, box_step = p.epilogue.fusion == Fusion::gate ? 0 : kN / 2;
    const auto load_b = [](auto&&... box)
                            FASTOPS_INLINE { kPaired ? ptx::tma_load_to_pair(box...) : ptx::tma_load(box...); };
    Cursor cursor;
    each_work(job.schedule, [&](const Work& work) FASTOPS_INLINE {
      const auto batch_of = [&](const Operand& operand) {
        return [inner = operand.batch_strides[1] ? work.batch[1] : 0,
                outer = operand.batch_strides[0] ? work.batch[0] : 0](int col, int row) {
          return Coordinates{col, row, inner, outer};
        };
      };
      const auto in_a = batch_of(p.a), in_b = batch_of(p.b);
      const int m = work.m, n = work.n;
      _Pragma("unroll 1") for (int step = work.k_begin; step < work.k_end; ++step, cursor.advance()) {
        Stage& stage = shared.stages[cursor.stage];
        const int k = step * kPanelCols;
        ptx::Mbarrier& full = shared.ring.acquire(cursor, maps.stage_bytes);
        FASTOPS_UNROLL
        for (int i = 0; i < (kTransposeA ? kM / 64 : 1); ++i) {
          ptx::tma_load(stage.a + i * kSquarePanelBytes, maps.a, kTransposeA ? in_a(m + 64 * i, k) : in_a(k, m), full);
        }
        constexpr int kBoxes = kTransposeB ? kN / 64 : 2;
        const int boxes = kTransposeB ? kBoxes : maps.b_boxes, first = kPaired && kBoxes % 2 ? rank ^ step % 2 : rank;
        FASTOPS_UNROLL
        for (int slot = 0; slot < kBoxes; slot += 1 + kPaired) {
          const int i = first + slot;
          if (i >= boxes) break;
          load_b(stage.b + i * int(sizeof(stage.b) / kBoxes), maps.b[kTransposeB ? 0 : i],
                 kTransposeB ? in_b(n + 64 * i, k) : in_b(k, n + i * box_step), full);
        }
      }
    });
    if (kPaired) shared.ring.drain(cursor);
  }

  static FASTOPS_DEVICE void produce(Shared& shared, const Job& job, const TensorMaps& maps) {
    with_layout(job.p, [&](auto transpose_a, auto transpose_b) FASTOPS_INLINE {
      if (job.schedule.cluster == 2) return produce<transpose_a.value, transpose_b.value, true>(shared, job, maps);
      produce<transpose_a.value, transpose_b.value, false>(shared, job, maps);
    });
  }

  // A spare warp of the producer's warpgroup sums one panel of A over k, as it passes through the ring. The tiles of
  // one row see the same A, so they take turns, four k at a time.
  static FASTOPS_DEVICE void sum_rows(Shared& shared, const Job& job, int panel) {
    const int lane = threadIdx.x % kWarpSize, col = lane % 8 * 8;
    Cursor cursor;
    each_work(job.schedule, [&](const Work& work) FASTOPS_INLINE {
      Vec<float, 8> sums = {};
      for (int step = work.k_begin, k = 4 * work.column; step < work.k_end; ++step, k -= 64, cursor.advance()) {
        const auto& a = reinterpret_cast<const SharedTile<T, 64, kPanelCols>*>(shared.stages[cursor.stage].a)[panel];
        shared.ring.await(cursor);
#pragma unroll 1
        for (; k < 64; k += 4 * job.schedule.columns) sums += load_aligned<8>(a.at(k + lane / 8, col)).unpack();
        __syncwarp();
        shared.ring.release(cursor.stage, job.schedule.cluster);
      }
      for (int distance : {8, 16})
        sums = sums.map([&](float part) { return part + __shfl_xor_sync(kAllLanes, part, distance); });
      const int64_t row = work.m + 64 * panel + col;
      if (lane < 8) store(job.p.row_sums.as<float>() + work.share * job.p.m + row, sums, smaller(job.p.m - row, 8));
    });
  }

  template <bool kTransposeA, bool kTransposeB>
  static FASTOPS_DEVICE void multiply(Accumulators& accumulators, Shared& shared, Cursor& cursor, const Job& job,
                                      const Work& work, int consumer) {
    const int a_offset = kPingPong ? 0 : consumer * kSquarePanelBytes;
    int step = work.k_begin, previous = 0;
#pragma unroll 1
    do {
      const Stage& stage = shared.stages[cursor.stage];
      const PanelDescriptor<kTransposeA> a(stage.a + a_offset);
      const PanelDescriptor<kTransposeB> b(stage.b);
      shared.ring.await(cursor);
      ptx::wgmma_begin();
      FASTOPS_UNROLL
      for (int k = 0; k < 4; ++k) {
        FASTOPS_UNROLL
        for (int s = 0; s < kStrips; ++s) {
          ptx::wgmma<T, kN, kTransposeA, kTransposeB>(accumulators[s], a.at(k, s), b.at(k),
                                                      k > 0 || step > work.k_begin);
        }
      }
      ptx::wgmma_commit();
      // One group stays in flight, so it is the stage before that has come free.
      ptx::wgmma_await<1>();
      if (step > work.k_begin) shared.ring.release(previous, job.schedule.cluster);
      previous = cursor.stage;
      cursor.advance();
    } while (++step < work.k_end);
    if (kPingPong && threadIdx.x % kWarpSize == 0) shared.turn[consumer ^ 1].arrive();
    ptx::wgmma_await<0>();
    FASTOPS_UNROLL
    for (int s = 0; s < kStrips; ++s) ptx::pin(accumulators[s]);
    shared.ring.release(previous, job.schedule.cluster);
  }

  template <typename Finish>
  static FASTOPS_DEVICE void consume(Shared& shared, const Job& job, const TensorMaps& maps, int warp, Finish finish) {
    TmaPort<kBuffers> port{{shared.staging[warp], job.has_aligned_rows}, maps.outputs};
    const int consumer = warp / 4;
    Cursor cursor;
    int tiles_seen = 0;
    each_work(job.schedule, [&](const Work& work) FASTOPS_INLINE {
      const int tile = tiles_seen++;
      if (kPingPong && tile % 2 != consumer) return cursor.skip(work.k_end - work.k_begin);
      const Strips strips{work.matrix, work.m + 16 * (kPingPong ? warp % 4 : warp), work.n, 64};
      const BiasShare<kN> bias(job.p, work.n);
      if (kPingPong && tile > 0) shared.turn[consumer].wait((tile - 1) / 2 % 2);
      Accumulators accumulators;
      with_layout(job.p, [&](auto transpose_a, auto transpose_b) FASTOPS_INLINE {
        multiply<transpose_a.value, transpose_b.value>(accumulators, shared, cursor, job, work, consumer);
      });
      bias.add_to(accumulators, job.p);
      finish(accumulators, strips, port);
    });
    port.template reclaim<0>();  // Shared memory must outlive the stores that read it.
  }

  // The whole kernel. Each consumer warp adds the bias to its part of every tile, and calls
  // finish(accumulators, strips, port).
  template <typename Finish>
  static FASTOPS_DEVICE void run(const Job& job, const TensorMaps& maps, Finish finish) {
    auto& shared = *dynamic_shared<Shared>();
    const int warp = warp_index();
    const int summing_warps = job.p.row_sums ? kM / 64 : 0;
    if (threadIdx.x == 0) {
      ptx::prefetch(maps.a), ptx::prefetch(maps.b[0]), ptx::prefetch(maps.b[1]);
      shared.ring.init((4 * (kPingPong ? 1 : kConsumers) + summing_warps) * job.schedule.cluster);
      shared.turn[0].init(4), shared.turn[1].init(4);
      ptx::publish_barriers();
    }
    if (threadIdx.x == kWarpSize && job.has_aligned_rows) ptx::prefetch(maps.outputs[0]);
    __syncthreads();
    if (job.schedule.cluster > 1) ptx::sync_cluster();
    job.is_independent ? ptx::admit_next_kernel() : ptx::await_previous_kernel();

    if (warp >= 4 * kConsumers) {
      if constexpr (kConsumers > 1) ptx::shrink_registers<kProducerRegisters>();
      if (warp % 4 == 0) {
        if (ptx::elect_one()) produce(shared, job, maps);
      } else if (warp % 4 <= summing_warps) {
        sum_rows(shared, job, warp % 4 - 1);
      }
    } else {
      if constexpr (kConsumers > 1) ptx::grow_registers<kConsumerRegisters>();
      consume(shared, job, maps, warp, finish);
      // The next kernel waits only for this one, which therefore must not end before the previous one. One block is
      // enough for that, and the others free their multiprocessors.
      if (job.is_independent && blockIdx.x == 0) ptx::await_previous_kernel();
    }
  }

  static LaunchShape launch_shape(const Gpu& gpu, const Schedule& schedule) {
    return {.blocks = smaller(schedule.items(), gpu.multiprocessors / schedule.cluster) * schedule.cluster,
            .threads = kThreads,
            .shared_bytes = sizeof(Shared),
            .cluster = schedule.cluster,
            .starts_early = true};
  }
};

template <typename T, TileName kName>
__global__ void __launch_bounds__(Sm90<T, kName>::kThreads, 1)
    sm90_kernel(const __grid_constant__ Job job, const __grid_constant__ TensorMaps maps) {
  if constexpr (ptx::kHasSm90 && is_half<T>) {
    using Kernel = Sm90<T, kName>;
    Kernel::run(job, maps, [&](auto& accumulators, const Strips& strips, auto& port) FASTOPS_INLINE {
      finish_strips<T, Kernel::kFusesAll>(accumulators, job.p, strips, port);
    });
  }
}

inline TensorMap operand_map(const Gpu& gpu, const Problem& p, const Operand& operand, int64_t outer, int box_rows) {
  const auto batch = [&](int dim) { return operand.batch_strides[dim] ? p.batch[dim] : 1; };
  const bool transposed = operand.transposed;
  return make_tensor_map(gpu, {.data = operand.data,
                               .sizes = {transposed ? outer : p.k, transposed ? p.k : outer, batch(1), batch(0)},
                               .strides = {transposed ? operand.k_stride : operand.outer_stride,
                                           operand.batch_strides[1], operand.batch_strides[0]},
                               .box_rows = transposed ? 64 : box_rows});
}

inline TensorMap output_map(const Gpu& gpu, const Job& job, int output) {
  const Problem& p = job.p;
  const int64_t units = size_of(p.epilogue.dtype) / 2, stride = p.epilogue.stride * units;
  return make_tensor_map(gpu, {.data = p.epilogue.outputs[output],
                               .sizes = {p.n * units, p.m, p.matrices() * job.schedule.splits, 1},
                               .strides = {stride, p.m * stride, 0},
                               .box_rows = 16});
}

inline TensorMaps tensor_maps(const Gpu& gpu, const Job& job, const TileShape& tile) {
  const Problem& p = job.p;
  const bool gated = p.epilogue.fusion == Fusion::gate;
  // TMA is slow at filling rows with zeros, so a thin operand loads only the rows it has. The rest of the stage keeps
  // stale values, which reach only outputs that are never stored.
  const int a_rows = p.a.transposed ? tile.m : smaller(p.m, tile.m);
  const int b_rows = p.b.transposed ? tile.n / 2 : smaller(p.n, tile.n / 2);
  TensorMaps maps{operand_map(gpu, p, p.a, p.m, a_rows), {operand_map(gpu, p, p.b, p.n, b_rows)}};
  maps.b[1] = gated ? operand_map(gpu, p, p.b_up, p.n, b_rows) : maps.b[0];
  maps.b_boxes = p.b.transposed || gated || p.n > b_rows ? 2 : 1;
  maps.stage_bytes = (a_rows + maps.b_boxes * b_rows) * kPanelRowBytes;
  for (int i = 0; i < 3; ++i) {
    if (job.has_aligned_rows && p.epilogue.outputs[i]) maps.outputs[i] = output_map(gpu, job, i);
  }
  return maps;
}

template <typename T, TileName kName>
void launch_sm90(const Gpu& gpu, const Job& job) {
  launch(sm90_kernel<T, kName>, gpu, Sm90<T, kName>::launch_shape(gpu, job.schedule), job,
         tensor_maps(gpu, job, shape_of(kName)));
}

}  // namespace fastops::gemm
