// Attention forward on Hopper: persistent, warp-specialised, on TMA and wgmma.
//
// One thread draws tiles of queries and streams their blocks of keys. Each consumer warpgroup owns 64 queries. In a
// step it starts S = Q K^T for a new block and O += P V for the one before, and takes the softmax of S while the second
// product runs. The warpgroups take turns to start theirs, so one's softmax also hides under another's products.
//
// Steps run on across tiles: the last P V of a tile goes with the first Q K^T of the next. So there is one loop with no
// prologue, in which only the very first P V and the very last Q K^T are idle. Bound by the tensor cores, with
// 4 * queries * keys * head size operations; at head size 64, as much by the exponentials.
#pragma once

#include "attention/online_softmax.cuh"
#include "attention/sm90.cuh"
#include "attention/units.h"

namespace fastops::attention {

struct ForwardMaps {
  TensorMap q, k, v, out;
};

template <typename T, int kHead, int kConsumers, bool kModified, bool kBiased>
struct Sm90Forward {
  // At head size 512 the registers hold half of the output. Both consumers then form the scores of the same queries.
  static constexpr bool kSharesQueries = kHead == 512;
  static constexpr int kValue = value_size_for(kHead), kCols = kSharesQueries ? kValue / kConsumers : kValue;
  static constexpr int kQueries = kSharesQueries ? 64 : 64 * kConsumers, kKeys = kBiased || (kModified && kHead > 64)
                                                                                     ? 64
                                                                                 : kHead == 256 ? 80
                                                                                                : 128;
  static_assert(!kBiased || kKeys == TiledBias::kForwardKeys);
  static constexpr int kStages = kHead == 64 ? 3 : kHead == 512 ? 1 : 2, kQueryBuffers = kHead > 128 ? 1 : kStages;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroupSize;
  static constexpr int kProducerRegisters = kConsumers == 3 ? 32 : 40, kConsumerRegisters = kConsumers == 3 ? 160 : 232;
  static constexpr int kTiles = 8;  // more than the producer can run ahead

  // The widest heads leave no shared memory for this, and three consumers are quicker without.
  static constexpr bool kStagesOutput = kHead <= 128 && kConsumers == 2;

  // What the producer tells the consumers about the keys in a stage.
  struct alignas(8) Step {
    int key;
    bool needs_mask, closes_tile, is_idle;
  };
  struct Shared {
    Panels<T, kQueries, kHead> q[kQueryBuffers];
    Panels<T, kKeys, kHead> k[kStages];
    Panels<T, kKeys, kValue> v[kStages];
    StagedStrip<T> out[kStagesOutput ? 4 * kConsumers * kHead / kPanelCols : 1];
    Ring<kStages> keys, values;
    Step steps[kStages];
    Tile tiles[kTiles];
  };
  using Cursor = RingCursor<kStages>;

  // Where a consumer warp's strip of the output begins, within a tile.
  static constexpr int row_of(int warp) { return 16 * (kSharesQueries ? warp % 4 : warp); }
  static constexpr int col_of(int warp) { return kSharesQueries ? warp / 4 * kCols : 0; }

  static FASTOPS_DEVICE void produce(Shared& shared, const Params& p, const Tiling& tiling, const ForwardMaps& maps) {
    Cursor cursor;
    struct Place {
      int batch, row, head;
    } before{-1};
    const auto send_values = [&]() FASTOPS_INLINE {
      ptx::Mbarrier& full = shared.values.acquire(cursor, before.batch < 0 ? 0 : sizeof(shared.v[0]));
      if (before.batch >= 0) shared.v[cursor.stage].load(maps.v, before.batch, before.row, before.head, full);
    };
    const auto draw = [&](unsigned count) FASTOPS_INLINE {
      return draw_tile<Side::queries, kQueries>(p, tiling, shared.tiles[count % kTiles]);
    };

    for (unsigned count = 0, more = draw(0); more; ++count) {
      const Tile& tile = shared.tiles[count % kTiles];
      const Mask& mask = tile.mask;
      const int end = mask.key_end(tile.first, kQueries), kv_head = tile.head / p.group;
      // A tile that sees nothing still takes one block, all masked, and so gets its zeros.
      int key = mask.next_block(mask.key_begin(tile.first) / 16 * 16, kKeys, end);
      for (bool opens = true; opens || key < end; opens = false, cursor.advance()) {
        const int next = mask.next_block(key + kKeys, kKeys, end);
        const Step step{key, !mask.allows_all(tile.first, kQueries, key, kKeys), next >= end, false};
        // All that can be done before the wait is, since after it the consumers are counting on the load.
        if (step.closes_tile) more = draw(count + 1);
        const Place place{tile.batch, tile.first_key + key, kv_head};
        shared.keys.await_free(cursor);
        shared.steps[cursor.stage] = step;
        ptx::Mbarrier& full = shared.keys.expect(cursor, sizeof(shared.k[0]) + (opens ? sizeof(shared.q[0]) : 0));
        shared.k[cursor.stage].load(maps.k, place.batch, place.row, place.head, full);
        // With a buffer for each stage, a free stage implies a free buffer.
        const auto send_queries = [&] {
          shared.q[count % kQueryBuffers].load(maps.q, tile.batch, tile.first_query + tile.first, tile.head, full);
        };
        if (opens && kQueryBuffers == kStages) send_queries();
        send_values();
        if (opens && kQueryBuffers < kStages) shared.keys.drain(cursor), send_queries();
        before = place, key = next;
      }
    }
    shared.keys.await_free(cursor);
    shared.steps[cursor.stage] = {0, false, false, true};
    shared.keys.expect(cursor, 0);
    send_values();
  }

  static FASTOPS_DEVICE void write_output(Shared& shared, const Params& p, const ForwardMaps& maps, const Tile& tile,
                                          int warp, const float (&out)[kCols / 2], Vec<float, 2> factors) {
    const int first = tile.first + row_of(warp), col = col_of(warp);
    const StripPlace at{tile.batch, tile.first_query + first, tile.head, tile.mask.queries - first};
    if constexpr (kStagesOutput) {
      reclaim_staging();
      send_strip(shared.out + warp * (kHead / kPanelCols), maps.out, p.out, at, out, factors);
    } else {
      store_strip(p.out.at<T>(at.batch, at.row, at.head) + col, p.out.row_stride, at.rows, p.out.size - col, out,
                  factors);
    }
  }

  // An idle step has no tile, and one that sees nothing may lie past the keys. Any block serves those.
  static FASTOPS_DEVICE void load_bias(float (&bias)[kKeys / 2], const Params& p, const Tile& tile, Step step,
                                       int warp) {
    const TiledBias& tiles = p.tiled_bias;
    const int key = smaller(step.key, p.sequences.keys / 16 * 16);
    const float* first =
        tiles.values + (step.is_idle ? 0 : tiles.offset(tile.batch, tile.head, tile.first + row_of(warp), key));
    each_index<kKeys / 16>([&](int block) { load_block(part_of<8>(bias, block), first + block * tiles.strides[3]); });
  }

  static FASTOPS_DEVICE void consume(Shared& shared, const Params& p, const ForwardMaps& maps, int warp) {
    const int consumer = warp / 4;
    const auto pass_turn = [&] { ptx::pass_barrier(1 + (consumer + 1) % kConsumers, 2 * kWarpgroupSize); };
    if (consumer == kConsumers - 1) pass_turn();

    float out[kCols / 2] = {};
    uint32_t weights[kKeys / 4] = {};
    OnlineSoftmax<T, kModified> softmax;
    Cursor cursor;
    unsigned count = 0;
    shared.keys.await(cursor);
    for (bool opens = true;;) {
      float scores[kKeys / 2];
      const Step step = shared.steps[cursor.stage];
      float bias[kKeys / 2];
      if constexpr (kBiased) load_bias(bias, p, shared.tiles[count % kTiles], step, warp);
      ptx::wait_at_barrier(1 + consumer, 2 * kWarpgroupSize);
      start_product<T, kHead>(scores, shared.q[count % kQueryBuffers].along_rows(kSharesQueries ? 0 : consumer),
                              shared.k[cursor.stage].along_rows());
      shared.values.await(cursor);
      ptx::pin(weights), ptx::pin(out);
      ptx::wgmma_begin();
      add_weighted_rows<T>(out, weights, shared.v[cursor.stage].down_columns(col_of(warp) / kPanelCols));
      ptx::wgmma_commit();
      pass_turn();

      const Tile &tile = shared.tiles[count % kTiles], &closed = shared.tiles[(count - 1) % kTiles];
      Vec<float, 2> factors;
      if (opens && count > 0) {
        factors = softmax.finish(p, closed, closed.first + row_of(warp));
        softmax = {};
      }
      await_product<1>(scores);
      shared.keys.release(cursor.stage);

      const auto strip = [&] { return Strip<false>{tile, tile.head, tile.first + row_of(warp), step.key}; };
      if (step.needs_mask) strip().hide(scores);
      if constexpr (kModified) to_logits<T>(scores, p, kBiased ? bias : nullptr);
      const Vec<float, 2> decay = softmax.step(scores, p);
      if (!opens) factors = decay;
      if constexpr (kModified) strip().drop(scores, p);
      ptx::pin(scores);

      // The loop in this wait also stops ptxas from hoisting the next one above the softmax.
      const int stage = cursor.stage;
      cursor.advance();
      if (!step.is_idle) shared.keys.await(cursor);
      await_product<0>(out);
      ptx::pin(weights);
      shared.values.release(stage);
      round_pairs<T>(weights, scores);
      if (opens) {
        if (count > 0) write_output(shared, p, maps, closed, warp, out, factors);
        if (step.is_idle) return reclaim_staging();
        each_index<kCols / 2>([&](int i) { out[i] = 0; });
      } else {
        rescale(out, factors);
      }
      opens = __any_sync(kAllLanes, step.closes_tile);  // The vote keeps `count` in a uniform register.
      count += opens;
    }
  }
};

template <typename T, int kHead, int kConsumers, bool kModified, bool kBiased>
__global__ void __launch_bounds__((kConsumers + 1) * kWarpgroupSize, 1)
    sm90_forward_kernel(const __grid_constant__ Params p, const __grid_constant__ Tiling tiling,
                        const __grid_constant__ ForwardMaps maps) {
  if constexpr (ptx::kHasSm90 && is_half<T>) {
    using Kernel = Sm90Forward<T, kHead, kConsumers, kModified, kBiased>;
    auto& shared = *dynamic_shared<typename Kernel::Shared>();
    const int warp = warp_index();
    if (threadIdx.x == 0) {
      ptx::prefetch(maps.q), ptx::prefetch(maps.k), ptx::prefetch(maps.v);
      shared.keys.init(kConsumers * kWarpgroupSize), shared.values.init(kConsumers * kWarpgroupSize);
      ptx::publish_barriers();
    }
    __syncthreads();
    ptx::await_previous_kernel();

    if (warp >= 4 * kConsumers) {
      ptx::shrink_registers<Kernel::kProducerRegisters>();
      if (warp % 4 == 0 && ptx::elect_one()) Kernel::produce(shared, p, tiling, maps);
    } else {
      ptx::grow_registers<Kernel::kConsumerRegisters>();
      Kernel::consume(shared, p, maps, warp);
    }
  }
}

template <typename T, bool kModified>
void launch_forward_sm90(const Gpu& gpu, const Params& p) {
  const auto run = [&]<int kHead, int kConsumers, bool kBiased = false>(Constant<kHead>, Constant<kConsumers>,
                                                                        std::bool_constant<kBiased> = {}) {
    using Kernel = Sm90Forward<T, kHead, kConsumers, kModified, kBiased>;
    const Tiling tiling(p.sequences, Side::queries, Kernel::kQueries, p.heads, gpu.multiprocessors);
    const ForwardMaps maps{map_of(gpu, p, p.q, Side::queries, Kernel::kQueries),
                           map_of(gpu, p, p.k, Side::keys, Kernel::kKeys),
                           map_of(gpu, p, p.v, Side::keys, Kernel::kKeys), map_of(gpu, p, p.out, Side::queries, 16)};
    launch(sm90_forward_kernel<T, kHead, kConsumers, kModified, kBiased>, gpu, persistent_shape<Kernel>(gpu, tiling), p,
           tiling, maps);
  };
  if constexpr (kModified) {
    if (p.bias.data && sm90_head_size(p) == 64) return run(Constant<64>{}, Constant<2>{}, std::true_type{});
    if (p.bias.data) return run(Constant<128>{}, Constant<2>{}, std::true_type{});
    if (sm90_head_size(p) == 512) return run(Constant<512>{}, Constant<2>{});
  }
  if (sm90_head_size(p) == 256) return run(Constant<256>{}, Constant<2>{});
  if (sm90_head_size(p) == 192) return run(Constant<192>{}, Constant<2>{});
  if (sm90_head_size(p) == 128) return run(Constant<128>{}, Constant<2>{});
  if constexpr (!kModified) {
    // A third warpgroup hides more of the exponentials, but its tiles waste more at the end and on the diagonal.
    if (p.sequences.queries / larger(p.sequences.packed - 1, 1) >= 2048) return run(Constant<64>{}, Constant<3>{});
  }
  run(Constant<64>{}, Constant<2>{});
}

}  // namespace fastops::attention
