// The warp-specialised pipeline of the GEMM, the convolutions and the fused loss.
//
// A producer thread fills a ring of stages by TMA, running ahead across tiles, and consumer warpgroups multiply them.
// They either share each tile, or two play ping-pong: they own alternate tiles and take turns on the tensor cores, so
// that one's epilogue hides under the other's mainloop. A kernel says what a stage holds, and which tile is next.
#pragma once

#include "common/pipeline.cuh"
#include "common/runtime/launch.cuh"

namespace fastops {

struct NoStaging {};

// A tile's mainloop may run in several parts. In ping-pong it has the tensor cores from the first to the last.
struct MainloopPart {
  bool starts = true, ends = true;
};

// All of a block's dynamic shared memory. Staging is the epilogue's part of it.
template <typename Stage, int kStages, typename Staging = NoStaging, bool kPingPong = false>
struct WgmmaPipeline {
  using Cursor = RingCursor<kStages>;

  Stage stages[kStages];
  Staging staging;
  Ring<kStages> ring;
  ptx::Mbarrier turn[2];

  // For every thread of the cluster. In each block, so many warps read each stage.
  static FASTOPS_DEVICE WgmmaPipeline& start(int reading_warps, int cluster, int copying_threads = 0) {
    static_assert(sizeof(WgmmaPipeline) <= 227 * 1024);
    auto& pipeline = *dynamic_shared<WgmmaPipeline>();
    if (threadIdx.x == 0) {
      pipeline.ring.init(reading_warps * cluster, copying_threads);
      if (kPingPong) pipeline.turn[0].init(4), pipeline.turn[1].init(4);
      ptx::publish_barriers();
    }
    __syncthreads();
    if (cluster > 1) ptx::sync_cluster();
    return pipeline;
  }

  // The state of the one thread that loads.
  struct Producer {
    WgmmaPipeline& pipeline;
    int cluster;
    Cursor cursor = {};

    // Waits for a free stage, and calls load(stage, barrier), whose loads must report `bytes` to the barrier.
    template <typename Load>
    FASTOPS_DEVICE void fill(int bytes, Load&& load) {
      load(pipeline.stages[cursor.stage], pipeline.ring.acquire(cursor, bytes));
      cursor.advance();
    }

    FASTOPS_DEVICE void finish() {
      if (cluster > 1) pipeline.ring.drain(cursor);
    }
  };

  // The state of a warp that reads every stage with plain loads.
  struct Reader {
    WgmmaPipeline& pipeline;
    int cluster;
    Cursor cursor = {};

    template <typename Read>
    FASTOPS_DEVICE void next(Read&& read) {
      pipeline.ring.await(cursor);
      read(pipeline.stages[cursor.stage]);
      __syncwarp();
      pipeline.ring.release(cursor.stage, cluster);
      cursor.advance();
    }
  };

  // The state of the `index`-th warpgroup that multiplies.
  struct Consumer {
    WgmmaPipeline& pipeline;
    int cluster, index;
    Cursor cursor = {};
    int tiles_seen = 0;

    // For each of the block's tiles, in order. If the tile is the other consumer's, this skips its stages.
    FASTOPS_DEVICE bool claim(int stages) {
      if (!kPingPong || tiles_seen++ % 2 == index) return true;
      cursor.skip(stages);
      return false;
    }

    // The mainloop of a claimed tile, of at least one step. issue(stage, step in the stage, accumulate) starts a
    // step's wgmmas, of which the first must overwrite the accumulators unless `accumulate`.
    template <typename Accumulators, typename Issue>
    FASTOPS_DEVICE void multiply(Accumulators& accumulators, int steps, Issue&& issue, int steps_per_stage = 1,
                                 MainloopPart part = {}) {
      if (kPingPong && part.starts && tiles_seen > 1) pipeline.turn[index].wait((tiles_seen - 2) / 2 % 2);
      int step = 0, in_stage = 0, previous = 0;
      // A `do` loop, because ptxas serialises wgmma if a path can skip the first one.
#pragma unroll 1
      do {
        if (in_stage == 0) pipeline.ring.await(cursor);
        ptx::wgmma_begin();
        issue(pipeline.stages[cursor.stage], in_stage, step > 0);
        ptx::wgmma_commit();
        // One group stays in flight, so it is the stage before that has come free.
        ptx::wgmma_await<1>();
        if (in_stage == 0 && step > 0) pipeline.ring.release(previous, cluster);
        if (steps_per_stage == 1 || ++in_stage == steps_per_stage)
          in_stage = 0, previous = cursor.stage, cursor.advance();
      } while (++step < steps);
      if (kPingPong && part.ends && threadIdx.x % kWarpSize == 0) pipeline.turn[index ^ 1].arrive();
      ptx::wgmma_await<0>();
      pin(accumulators);
      pipeline.ring.release(previous, cluster);
    }
  };

 private:
  template <typename Row, int N>
  static FASTOPS_DEVICE void pin(Row (&accumulators)[N]) {
    if constexpr (std::is_array_v<Row>) {
      each_index<N>([&](int i) { ptx::pin(accumulators[i]); });
    } else {
      ptx::pin(accumulators);
    }
  }
};

}  // namespace fastops
