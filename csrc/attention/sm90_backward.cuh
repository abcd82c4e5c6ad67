// Attention backward on Hopper. With P = exp(scale * Q K^T - lse):
//   dS = P * (dO V^T - delta),  dQ = scale * dS K,  dK = scale * dS^T Q,  dV = P^T dO
//
// A block keeps a tile of keys, with their dK and dV in registers, and streams the queries of the whole group of heads.
// It forms the transposed scores, so that P and dS go from registers into the products for dV and dK. For dQ, dS passes
// through shared memory, and a writer warp adds each warpgroup's chunk to float32 sums in global memory. Bound by the
// tensor cores, with 10 * queries * keys * head size operations, and nearly as much by shared memory.
#pragma once

#include "attention/sm90.cuh"
#include "attention/sm90_query_sums.cuh"
#include "attention/units.h"

namespace fastops::attention {

struct BackwardMaps {
  TensorMap q, k, v, grad_out, grad_k, grad_v;
};

// How the two consumer warpgroups divide a step:
//   head size   queries x keys   scores     dK, dV        dQ
//   64          128 x 128        by keys    by keys       by queries
//   128         64 x 128         by keys    by keys       by columns
//   192, 128    64 x 64          both all   by columns    by columns, in two rounds
//   256         64 x 64          both all   by columns    by columns, in two rounds
// At 192, both form the middle 64 columns of dK and dQ, so that they run the same code. The second drops its copy.
template <typename T, int kHead, bool kModified, bool kBiased>
struct Sm90Backward {
  static constexpr bool kWide = kHead > 128, kOverlaps = kHead == 192;
  static constexpr int kValue = value_size_for(kHead), kQueries = kHead == 64 ? 128 : 64, kKeys = kWide ? 64 : 128;
  static constexpr int kKeyCols = kWide ? 128 : kHead, kValueCols = kWide ? kValue / 2 : kValue;  // of a consumer
  // A step's dQ is formed at the start of the next, so that handing it over hides under that step's products. The
  // warpgroups take turns to start those, which keeps them out of step.
  static constexpr bool kDefersChunk = !kWide, kTakesTurns = !kWide && !kModified;
  // Between tiles, a warp's rows of dS are free, and have room for dK and dV at this size alone.
  static constexpr bool kStagesResults = kHead == 64;
  static constexpr int kRounds = kWide ? 2 : 1;
  static constexpr int kKeyStages = kHead == 64 || kHead == 192 ? 2 : 1, kQueryStages = kHead == 128 ? 3 : 2,
                       kGradStages = kHead == 256 ? 1 : kQueryStages;
  static constexpr int kConsumerWarps = 8, kThreads = 3 * kWarpgroupSize;
  static constexpr int kWorks = 4;  // more than the producer can run ahead

  // A tile of keys, and the blocks of queries that see it.
  struct Work {
    Tile tile;
    int query_begin, query_blocks;
    bool is_last;  // It then has no tile.

    // Calls visit(head, query). A long tile starts together with its neighbours, and a short one when a long one ends.
    // These directions keep both kinds in step with their neighbours, on queries that are in L2.
    template <typename Visit>
    FASTOPS_DEVICE void each_step(int group, Visit&& visit) const {
      for (int i = 0; i < query_blocks; ++i) {
        const int query = query_begin + kQueries * (tile.is_long ? query_blocks - 1 - i : i);
        for (int member = 0; member < group; ++member) visit(tile.head * group + member, query);
      }
    }
  };
  struct Step {
    int head, query, bias_offset;
    bool needs_mask;  // Also set with `split`, so that a usual step tests nothing else.
    const SplitLse<float>* split;
  };
  struct Shared {
    Panels<T, kKeys, kHead> k[kKeyStages];
    Panels<T, kKeys, kValue> v[kKeyStages];
    Panels<T, kQueries, kHead> q[kQueryStages];
    Panels<T, kQueries, kValue> grad_out[kGradStages];
    Panels<T, kKeys, kQueries> grad_scores[2];
    float grad_q[2][kChunkSize];
    float lse[kQueryStages][kQueries], delta[kQueryStages][kQueries];
    Ring<kKeyStages> keys;
    Ring<kQueryStages> queries;
    Ring<kGradStages> grads;
    ptx::Mbarrier chunk_full[2], chunk_free[2];
    Step steps[kQueryStages];
    Work works[kWorks];
  };

  // The chunk of dQ, among those of a step, that a consumer forms in a round.
  static constexpr int chunk_of(int consumer, int round) { return consumer * (kOverlaps ? 1 : kRounds) + round; }
  static constexpr bool drops_first(int consumer) { return kOverlaps && consumer == 1; }

  static FASTOPS_DEVICE void produce(Shared& shared, const BackwardParams& p, const Tiling& tiling,
                                     const BackwardMaps& maps) {
    RingCursor<kKeyStages> keys;
    RingCursor<kQueryStages> queries;
    RingCursor<kGradStages> grads;
    for (unsigned count = 0;; ++count, keys.advance()) {
      Work& work = shared.works[count % kWorks];
      const Tile& tile = work.tile;
      work.is_last = !draw_tile<Side::keys, kKeys>(p, tiling, work.tile);
      work.query_blocks = 0;
      if (!work.is_last && tile.mask.keeps_any(tile.first, kKeys)) {
        work.query_begin = tile.mask.query_begin(tile.first) / kQueries * kQueries;
        work.query_blocks = ceil_div(larger(tile.mask.query_end(tile.first, kKeys) - work.query_begin, 0), kQueries);
      }
      ptx::Mbarrier& full =
          shared.keys.acquire(keys, work.query_blocks ? sizeof(shared.k[0]) + sizeof(shared.v[0]) : 0);
      if (work.is_last) return;
      if (work.query_blocks == 0) continue;
      shared.k[keys.stage].load(maps.k, tile.batch, tile.first_key + tile.first, tile.head, full);
      shared.v[keys.stage].load(maps.v, tile.batch, tile.first_key + tile.first, tile.head, full);

      work.each_step(p.group, [&](int head, int query) FASTOPS_INLINE {
        constexpr int kTermBytes = sizeof(shared.lse[0]);
        const int64_t padded = p.padded_offset(tile, head) + query;
        const auto* split = split_lse_if(static_cast<float*>(p.row_lse)[padded], p, tile, head);
        const Step step{head, query, 0, !tile.mask.allows_all(query, kQueries, tile.first, kKeys) || split, split};
        shared.queries.await_free(queries);
        shared.steps[queries.stage] = step;
        if (kBiased) shared.steps[queries.stage].bias_offset = p.tiled_bias.offset(tile.batch, head, query, tile.first);
        ptx::Mbarrier& full = shared.queries.expect(queries, sizeof(shared.q[0]) + 2 * kTermBytes);
        shared.q[queries.stage].load(maps.q, tile.batch, tile.first_query + query, head, full);
        ptx::bulk_load(shared.lse[queries.stage], static_cast<float*>(p.row_lse) + padded, kTermBytes, full);
        ptx::bulk_load(shared.delta[queries.stage], static_cast<float*>(p.row_delta) + padded, kTermBytes, full);
        shared.grad_out[grads.stage].load(maps.grad_out, tile.batch, tile.first_query + query, head,
                                          shared.grads.acquire(grads, sizeof(shared.grad_out[0])));
        queries.advance(), grads.advance();
      });
    }
  }

  // Calls visit(work, stage) for each tile that the producer draws.
  template <typename Visit>
  static FASTOPS_DEVICE void each_work(Shared& shared, Visit&& visit) {
    RingCursor<kKeyStages> keys;
    for (unsigned count = 0;; ++count, keys.advance()) {
      shared.keys.await(keys);
      if (shared.works[count % kWorks].is_last) return;
      visit(shared.works[count % kWorks], keys.stage);
    }
  }

  static FASTOPS_DEVICE void write_chunks(Shared& shared, const BackwardParams& p, int consumer) {
    int parity = 0;
    each_work(shared, [&](const Work& work, int key_stage) FASTOPS_INLINE {
      shared.keys.release(key_stage);
      const ChunkWriter writer(p, work.tile, kKeys, work.query_blocks > 0);
      work.each_step(p.group, [&](int head, int query) FASTOPS_INLINE {
        for (int round = drops_first(consumer); round < kRounds; ++round, parity ^= 1) {
          const int64_t chunk =
              (p.padded_offset(work.tile, head) + query) / 64 * (kHead / 64) + chunk_of(consumer, round);
          const bool is_first = writer.await_turn(chunk, query, shared.chunk_full[consumer], parity);
          writer.write(chunk, shared.grad_q[consumer], is_first);
          shared.chunk_free[consumer].arrive();
          writer.pass_turn(chunk, is_first);
        }
      });
    });
    ptx::await_stores();
  }

  struct Consumer {
    Shared& shared;
    const BackwardParams& p;
    const int warp, index = warp / 4;
    const int key_block = kWide ? 0 : index, key_row = 64 * key_block + 16 * (warp % 4);
    const int key_panel = kWide ? chunk_of(index, 0) : 0, value_panel = kWide ? index * kValueCols / 64 : 0;
    RingCursor<kQueryStages> queries;
    RingCursor<kGradStages> grads;
    int parity = 0;  // of the step

    FASTOPS_DEVICE void start_chunk(float (&grad_q)[32], int key_stage, int round) {
      const int chunk = chunk_of(index, round);
      start_product<T, kKeys>(grad_q, shared.grad_scores[parity ^ 1].down_columns(kHead == 64 ? chunk : 0),
                              shared.k[key_stage].down_columns(kHead == 64 ? 0 : chunk));
    }

    // In the accumulators' own order, which has no bank conflicts.
    FASTOPS_DEVICE void hand_over(const float (&grad_q)[32], int phase) {
      shared.chunk_free[index].wait(phase ^ 1);
      each_index<8>([&](int i) {
        store_aligned(shared.grad_q[index] + place_in_chunk(4 * i),
                      Packed<float, 4>{grad_q[4 * i], grad_q[4 * i + 1], grad_q[4 * i + 2], grad_q[4 * i + 3]});
      });
      ptx::publish_shared_writes();
      shared.chunk_full[index].arrive();
    }

    // Of the step before. If there was none, the result is not used.
    FASTOPS_DEVICE void start_last_chunk(float (&grad_q)[32], int key_stage, bool follows) {
      float first_round[32];
      start_chunk(kWide ? first_round : grad_q, key_stage, 0);
      ptx::wgmma_await<1>();
      if (follows) shared.queries.release(queries.previous_stage()), shared.grads.release(grads.previous_stage());
      if constexpr (kWide) {
        start_chunk(grad_q, key_stage, 1);
        await_product<1>(first_round);
        if (follows && !drops_first(index)) hand_over(first_round, 0);
      }
    }

    FASTOPS_DEVICE void hand_over_last(const float (&grad_q)[32]) {
      hand_over(grad_q, kWide && !drops_first(index) ? 1 : parity ^ 1);
    }

    // The warp's `block`-th in this step, among the tiles of the bias or of its gradient.
    FASTOPS_DEVICE float* bias_block(float* tiles, int block) const {
      return tiles + (shared.steps[queries.stage].bias_offset + p.tiled_bias.offset(0, 0, 16 * block, key_row));
    }

    // Waits for the scores, after which kPending products were started, and makes logits of them.
    template <int kPending>
    FASTOPS_DEVICE void add_bias(float (&scores)[kQueries / 2]) const {
      float bias[kQueries / 2];
      each_index<kQueries / 16>(
          [&](int block) { load_block(part_of<8>(bias, block), bias_block(p.tiled_bias.values, block)); });
      await_product<kPending>(scores);
      each_index<kQueries / 2>([&](int i) { scores[i] = fmaf(scores[i], p.factors.scale, bias[i]); });
      ptx::pin(scores);
    }

    // Leaves the step's last chunk of dQ running, and hands over that of the step before, if it `follows` one.
    FASTOPS_DEVICE void step(float (&grad_k)[kKeyCols / 2], float (&grad_v)[kValueCols / 2], const Tile& tile,
                             int key_stage, bool follows) {
      const auto& q = shared.q[queries.stage];
      const auto& grad_out = shared.grad_out[grads.stage];
      float scores[kQueries / 2], grad_scores[kQueries / 2];
      float grad_q[32];
      if (kTakesTurns) ptx::wait_at_barrier(2 + index, 2 * kWarpgroupSize);
      if (kDefersChunk) start_last_chunk(grad_q, key_stage, follows);
      shared.queries.await(queries);
      start_product<T, kHead>(scores, shared.k[key_stage].along_rows(key_block), q.along_rows());
      if (kDefersChunk) {
        await_product<1>(grad_q);
        if (follows) hand_over_last(grad_q);
      }
      const Step& note = shared.steps[queries.stage];
      const auto strip = [&](int col) { return Strip<true>{tile, note.head, note.query + col, tile.first + key_row}; };
      uint32_t kept[kQueries / 64];  // Beside a bias, only now are there registers for the draws.
      if constexpr (kBiased) strip(0).find_survivors(kept, p);
      // With 128 queries, the bias must pass through the registers that dP takes next.
      if constexpr (kBiased && kQueries == 128) add_bias<0>(scores);
      shared.grads.await(grads);
      start_product<T, kValue>(grad_scores, shared.v[key_stage].along_rows(key_block), grad_out.along_rows());
      if (kTakesTurns) ptx::pass_barrier(3 - index, 2 * kWarpgroupSize);

      const bool needs_mask = note.needs_mask;
      const float *lse = shared.lse[queries.stage], *delta = shared.delta[queries.stage];
      const auto exponentiate = [&](int i) {
        scores[i] = ptx::exp2_approx(fmaf(scores[i], p.factors.scale_log2, -of_column(lse, i)));
      };
      // The products of one part start while the next is worked on. A few exponentials fill the wait for dP.
      constexpr int kParts = kBiased ? kQueries / 32 : 2, kPart = kQueries / 2 / kParts,
                    kAhead = kModified ? 0 : kQueries / 8;

      if (kStagesResults && !follows) reclaim_staging();
      if constexpr (kBiased && kQueries < 128) add_bias<1>(scores);
      await_product<1>(scores);
      if (needs_mask) {
        strip(0).hide(scores);
        if ((!kModified || kBiased) && note.split) strip(0).subtract_split_lse(scores, note.split);
      }
      if constexpr (kAhead > 0) {
        each_index<kAhead>(exponentiate);
        ptx::pin(part_of<kAhead>(scores, 0));
        shared.grads.await(grads);  // Long over, but its loop stops ptxas from hoisting the next wait.
      }
      await_product<0>(grad_scores);

      uint32_t weights[kParts][kPart / 2], grad_weights[kParts][kPart / 2];
      static_for<kParts>([&](auto part) FASTOPS_INLINE {
        constexpr int kFirst = part * kPart;
        if constexpr (kBiased) {
          each_index<kPart>([&](int i) {
            i += kFirst;
            differentiate_logit(scores[i], grad_scores[i], kept[i / 32] >> i % 32 & 1,
                                fast_exp(scores[i] - of_column(lse, i)), of_column(delta, i), p);
          });
          if (p.tiled_bias.grads) {
            each_index<kPart / 4>([&](int run) {
              const int i = kFirst + 4 * run;
              ptx::add_floats(bias_block(p.tiled_bias.grads, i / 8) + place_in_block(i % 8), grad_scores + i);
            });
          }
        } else if constexpr (kModified) {
          strip(2 * kFirst)
              .template differentiate<T>(
                  part_of<kPart>(scores, part), part_of<kPart>(grad_scores, part), nullptr, p, note.split,
                  [&](int i) { return of_column(lse, kFirst + i); },
                  [&](int i) { return of_column(delta, kFirst + i); });
        } else {
          each_index<kPart>([&](int i) {
            if (i += kFirst; i >= kAhead) exponentiate(i);
            grad_scores[i] = scores[i] * (grad_scores[i] - of_column(delta, i));
          });
        }
        round_pairs<T>(weights[part], part_of<kPart>(scores, part));
        round_pairs<T>(grad_weights[part], part_of<kPart>(grad_scores, part));
        if (!kWide || index == parity) {
          each_index<kPart / 8>([&](int i) {
            const int col = 2 * kFirst + 16 * i;
            ptx::store_matrices(shared.grad_scores[parity].panels[col / 64].address_of_a(key_row, col % 64),
                                part_of<4>(grad_weights[part], i));
          });
        }
        ptx::pin(weights[part]), ptx::pin(grad_weights[part]);
        ptx::wgmma_begin();
        add_weighted_rows<T>(grad_v, weights[part], grad_out.down_columns(value_panel), kFirst / 8);
        add_weighted_rows<T>(grad_k, grad_weights[part], q.down_columns(key_panel), kFirst / 8);
        ptx::wgmma_commit();
      });
      ptx::publish_shared_writes();
      ptx::wait_at_barrier(1, 2 * kWarpgroupSize);

      queries.advance(), grads.advance(), parity ^= 1;
      if (!kDefersChunk) start_last_chunk(grad_q, key_stage, true), await_product<0>(grad_q), hand_over_last(grad_q);
    }

    template <int N>
    FASTOPS_DEVICE void write_result(int panel, const TensorMap& map, const Heads& tensor, const Tile& tile, int col,
                                     const float (&sums)[N], float factor) {
      const int first = tile.first + key_row;
      const StripPlace at{tile.batch, tile.first_key + first, tile.head, tile.stored_keys - first};
      if constexpr (kStagesResults) {
        auto* staging = reinterpret_cast<StagedStrip<T>*>(shared.grad_scores[parity].panels[panel].at(key_row, 0));
        send_strip(staging, map, tensor, at, sums, {factor, factor});
      } else {
        store_strip(tensor.at<T>(at.batch, at.row, at.head) + col, tensor.row_stride, at.rows, tensor.size - col, sums,
                    {factor, factor});
      }
    }

    FASTOPS_DEVICE void run(const BackwardMaps& maps) {
      if (kTakesTurns && index == 1) ptx::pass_barrier(2, 2 * kWarpgroupSize);
      each_work(shared, [&](const Work& work, int key_stage) FASTOPS_INLINE {
        const Tile& tile = work.tile;
        float grad_k[kKeyCols / 2] = {}, grad_v[kValueCols / 2] = {};
        // The shuffle keeps the cursors in uniform registers.
        if (const int steps = __shfl_sync(kAllLanes, work.query_blocks * p.group, 0)) {
          ptx::pin(grad_k), ptx::pin(grad_v);
          int done = 0;
#pragma unroll 1
          do step(grad_k, grad_v, tile, key_stage, done > 0);
          while (++done < steps);
          if (kDefersChunk) {
            float grad_q[32];
            start_last_chunk(grad_q, key_stage, true);
            await_product<0>(grad_q);
            hand_over_last(grad_q);
          }
          ptx::pin(grad_k), ptx::pin(grad_v);
        }
        shared.keys.release(key_stage);

        if (kStagesResults) reclaim_staging();
        if (drops_first(index))
          write_result(0, maps.grad_k, p.grad_k, tile, 128, part_of<32>(grad_k, kOverlaps), p.factors.scale);
        else
          write_result(0, maps.grad_k, p.grad_k, tile, 64 * key_panel, grad_k, p.factors.scale);
        write_result(1, maps.grad_v, p.grad_v, tile, 64 * value_panel, grad_v, kModified ? p.factors.keep : 1);
      });
      if (kStagesResults) reclaim_staging();
    }
  };
};

template <typename T, int kHead, bool kModified, bool kBiased>
__global__ void __launch_bounds__(3 * kWarpgroupSize, 1)
    sm90_backward_kernel(const __grid_constant__ BackwardParams p, const __grid_constant__ Tiling tiling,
                         const __grid_constant__ BackwardMaps maps) {
  if constexpr (ptx::kHasSm90 && is_half<T>) {
    using Kernel = Sm90Backward<T, kHead, kModified, kBiased>;
    constexpr int kConsumerWarps = Kernel::kConsumerWarps;
    auto& shared = *dynamic_shared<typename Kernel::Shared>();
    const int warp = warp_index();
    if (threadIdx.x == 0) {
      ptx::prefetch(maps.q), ptx::prefetch(maps.k), ptx::prefetch(maps.v), ptx::prefetch(maps.grad_out);
      constexpr int kReaders = kConsumerWarps * kWarpSize;
      shared.keys.init(kReaders + 2), shared.queries.init(kReaders), shared.grads.init(kReaders);
      for (int consumer = 0; consumer < 2; ++consumer)
        shared.chunk_full[consumer].init(kWarpgroupSize), shared.chunk_free[consumer].init(1);
      ptx::publish_barriers();
    }
    __syncthreads();
    ptx::await_previous_kernel();

    if (warp >= kConsumerWarps) {
      ptx::shrink_registers<40>();
      const int role = warp - kConsumerWarps;
      if (role < 2 && ptx::elect_one()) Kernel::write_chunks(shared, p, role);
      if (role == 2 && ptx::elect_one()) Kernel::produce(shared, p, tiling, maps);
    } else {
      ptx::grow_registers<232>();
      typename Kernel::Consumer{shared, p, warp}.run(maps);
    }
  }
}

template <typename T, bool kModified>
void launch_backward_sm90(const Gpu& gpu, const BackwardParams& p) {
  const auto run = [&]<int kHead, bool kBiased = false>(Constant<kHead>, std::bool_constant<kBiased> = {}) {
    using Kernel = Sm90Backward<T, kHead, kModified, kBiased>;
    const Tiling tiling(p.sequences, Side::keys, Kernel::kKeys, p.kv_heads, gpu.multiprocessors);
    const BackwardMaps maps{map_of(gpu, p, p.q, Side::queries, Kernel::kQueries),
                            map_of(gpu, p, p.k, Side::keys, Kernel::kKeys),
                            map_of(gpu, p, p.v, Side::keys, Kernel::kKeys),
                            map_of(gpu, p, p.grad_out, Side::queries, Kernel::kQueries),
                            map_of(gpu, p, p.grad_k, Side::keys, 16),
                            map_of(gpu, p, p.grad_v, Side::keys, 16)};
    launch(sm90_backward_kernel<T, kHead, kModified, kBiased>, gpu, persistent_shape<Kernel>(gpu, tiling), p, tiling,
           maps);
  };
  if constexpr (kModified) {
    if (p.bias.data)
      return sm90_head_size(p) == 64 ? run(Constant<64>{}, std::true_type{}) : run(Constant<128>{}, std::true_type{});
  }
  switch (sm90_head_size(p)) {
    case 64: return run(Constant<64>{});
    case 128: return run(Constant<128>{});
    case 192: return run(Constant<192>{});
    default: return run(Constant<256>{});
  }
}

}  // namespace fastops::attention
