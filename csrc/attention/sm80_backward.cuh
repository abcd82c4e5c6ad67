// FlashAttention-2 backward on mma.sync. With P = exp(scale * Q K^T - lse):
//   dS = P * (dO V^T - delta),  dQ = scale * dS K,  dK = scale * dS^T Q,  dV = P^T dO
//
// The key kernel owns keys and streams queries, for dK and dV. It forms the transposed scores, so that P and dS go from
// registers into those products. For dQ, dS passes through shared memory, and the result is added to float32 sums.
//
// The query kernel owns queries and streams keys. It takes over dQ where that must repeat exactly, or where the bias
// has a gradient, at the cost of forming the scores twice. Both are bound by ldmatrix on Hopper.
#pragma once

#include "attention/sm80_query_sums.cuh"
#include "attention/units.h"

namespace fastops::attention {

// A block keeps two tiles of its own rows, and double-buffers two tiles of the other side's.
template <Side kSide, typename T, int kHead, int kStripsOfWarp, int kStreamedRows>
struct BackwardShared {
  static constexpr int kStrips = kStripsOfWarp, kWarpRows = 16 * kStrips, kOwned = kWarps * kWarpRows,
                       kStreamed = kStreamedRows;
  SharedTile<T, kOwned, kHead> owned[2];
  SharedTile<T, kStreamed, kHead> streamed[2][2];
  static constexpr int kTerms = kSide == Side::queries ? kOwned : 2 * kStreamed;
  alignas(16) float lse[kTerms], delta[kTerms];
  std::conditional_t<kSide == Side::keys, ScoreGradients<T, kOwned, kStreamed>, char> grad_scores;
  Tile tile;

  // Starts loading those of kCount queries.
  template <int kCount>
  FASTOPS_DEVICE void fetch_terms(int place, const BackwardParams& p, int head, int query) {
    if (threadIdx.x >= kCount / 2) return;
    const int part = threadIdx.x / 2 * 4;
    const float* source =
        static_cast<const float*>(threadIdx.x % 2 ? p.row_delta : p.row_lse) + p.padded_offset(tile, head);
    ptx::copy_async(ptx::shared_address((threadIdx.x % 2 ? delta : lse) + place + part), source + query + part, 16);
  }
};

// The sizes fill the registers without spilling.
template <typename T, int kHead, bool kModified>
using QueryShared = BackwardShared<Side::queries, T, kHead, kModified || kHead == 256 ? 1 : 2,
                                   kHead == 256                ? 16
                                   : kHead == 128 || kModified ? 32
                                                               : 64>;
template <typename T, int kHead, bool kModified>
using KeyShared = BackwardShared<Side::keys, T, kHead, kModified || kHead >= 128 ? 1 : 2,
                                 kHead == 256  ? 16
                                 : kHead == 32 ? 64
                                               : 32>;

// Turns Q K^T into P, and dO V^T into dS. With a bias, that becomes its gradient.
template <bool kModified, bool kTransposed, int N, typename Lse, typename Delta>
FASTOPS_DEVICE void differentiate(const Strip<kTransposed>& strip, float (&scores)[N], float (&grads)[N], float* bias,
                                  const Params& p, Lse&& lse, Delta&& delta) {
  if constexpr (kModified) {
    strip.differentiate(scores, grads, bias, p, lse, delta);
  } else {
    each_index<N>([&](int i) {
      scores[i] = ptx::exp2_approx(scores[i] * p.factors.scale_log2 - lse(i));
      grads[i] = scores[i] * (grads[i] - delta(i));
    });
  }
}

template <typename T, int kHead, bool kModified>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    sm80_query_gradient_kernel(const __grid_constant__ BackwardParams p, const __grid_constant__ Tiling tiling) {
  if constexpr (ptx::kHasSm80 && is_half<T>) {
    using Shared = QueryShared<T, kHead, kModified>;
    constexpr int kStrips = Shared::kStrips, kKeys = Shared::kStreamed;
    auto& shared = *dynamic_shared<Shared>();
    if (!find_tile<Side::queries, Shared::kOwned>(p, tiling, blockIdx.x, shared.tile)) return;
    const Tile& tile = shared.tile;
    const int warp_row = warp_index() * Shared::kWarpRows, first = tile.first + warp_row;

    fetch_queries(shared.owned[0], p.q, tile, tile.head, tile.first);
    fetch_queries(shared.owned[1], p.grad_out, tile, tile.head, tile.first);
    shared.template fetch_terms<Shared::kOwned>(0, p, tile.head, tile.first);
    Strips<kStrips, kHead> grad_q;
    stream_keys<Shared::kOwned>(
        shared.streamed, p, tile, first, [&](int key, const auto& k, const auto& v) FASTOPS_INLINE {
          const auto strip = [&](int s) { return Strip<false>{tile, tile.head, first + 16 * s, key}; };
          float bias[kKeys / 2] = {};
          if (kModified && p.bias.data && !strip(0).template load_bias<T>(bias, p.bias)) return;

          Strips<kStrips, kKeys> scores, grads;
          scores.add_dots(shared.owned[0], warp_row, k);
          if (!tile.mask.allows_all(first, Shared::kWarpRows, key, kKeys))
            each_index<kStrips>([&](int s) FASTOPS_INLINE { strip(s).hide(scores.values[s]); });
          grads.add_dots(shared.owned[1], warp_row, v);
          each_index<kStrips>([&](int s) FASTOPS_INLINE {
            const auto row = [&](int i) { return warp_row + 16 * s + accumulator_row(i); };
            differentiate<kModified>(
                strip(s), scores.values[s], grads.values[s], bias, p, [&](int i) { return shared.lse[row(i)]; },
                [&](int i) { return shared.delta[row(i)]; });
          });
          if (kModified && p.grad_bias.data) {
            each_index<kKeys / 2>([&](int i) {
              if (strip(0).exists(i))
                atomicAdd(static_cast<float*>(p.grad_bias.data) + strip(0).offset_in(p.grad_bias, i), bias[i]);
            });
          }
          if (!kModified || p.grad_q.data) grad_q.add_weighted_rows(grads, k);
        });
    if (!p.grad_q.data) return;
    grad_q.template write<T>(p.grad_q, tile, tile.first_query + first, tile.mask.queries - first,
                             [&](int) { return Vec<float, 2>::filled(p.factors.scale); });
  }
}

// The block walks every query head of its group, so no other block adds to its rows.
template <typename T, int kHead, bool kModified, bool kForK, bool kForV, typename Shared>
FASTOPS_DEVICE void sum_key_gradients(Shared& shared, const BackwardParams& p) {
  constexpr int kStrips = Shared::kStrips, kQueries = Shared::kStreamed;
  const Tile& tile = shared.tile;
  const Mask& mask = tile.mask;
  const int warp_row = warp_index() * Shared::kWarpRows, first = tile.first + warp_row;
  const auto query_begin = [&] { return mask.query_begin(tile.first) / kQueries * kQueries; };
  const int query_end = mask.keeps_any(tile.first, Shared::kOwned) ? mask.query_end(tile.first, Shared::kOwned) : 0;

  int next_head = tile.head * p.group, next_query = query_begin();
  const auto fetch = [&](int buffer) FASTOPS_INLINE {
    fetch_queries(shared.streamed[buffer][0], p.q, tile, next_head, next_query);
    fetch_queries(shared.streamed[buffer][1], p.grad_out, tile, next_head, next_query);
    shared.template fetch_terms<kQueries>(kQueries * buffer, p, next_head, next_query);
    ptx::commit_copies();
  };
  if (next_query < query_end) {
    fetch_keys(shared.owned[0], p.k, tile, tile.head, tile.first);
    if (kForK) fetch_keys(shared.owned[1], p.v, tile, tile.head, tile.first);
    fetch(0);
  }

  // Where registers are left, V stays in them.
  constexpr bool kHolds = kHead == 128 && !kModified;
  uint32_t held[kHead / 16][kStrips][4];
  if constexpr (kHolds) {
    ptx::await_copies<0>();
    __syncthreads();
    each_index<kHead / 16>([&](int k) { shared.owned[1].load_a(held[k][0], warp_row, 16 * k); });
  }
  Strips<kStrips, kHead> grad_k, grad_v;
  for (int buffer = 0; next_query < query_end; buffer ^= 1) {
    const int head = next_head, query = next_query;
    next_query += kQueries;
    if (next_query >= query_end && ++next_head < (tile.head + 1) * p.group) next_query = query_begin();
    ptx::await_copies<0>();
    __syncthreads();
    if (next_query < query_end) fetch(buffer ^ 1);
    const auto strip = [&](int s) { return Strip<true>{tile, head, query, first + 16 * s}; };
    float bias[kQueries / 2] = {};
    const bool sees_any = !mask.band_misses(query, kQueries, first, Shared::kWarpRows) &&
                          !(kModified && p.bias.data && !strip(0).template load_bias<T>(bias, p.bias));
    if (sees_any) {
      const auto &q = shared.streamed[buffer][0], &grad_out = shared.streamed[buffer][1];
      Strips<kStrips, kQueries> scores, grads;
      scores.add_dots(shared.owned[0], warp_row, q);
      if (!mask.allows_all(query, kQueries, first, Shared::kWarpRows))
        each_index<kStrips>([&](int s) FASTOPS_INLINE { strip(s).hide(scores.values[s]); });
      if constexpr (kHolds)
        grads.add_dots(held, grad_out);
      else if constexpr (kForK)
        grads.add_dots(shared.owned[1], warp_row, grad_out);
      each_index<kStrips>([&](int s) FASTOPS_INLINE {
        differentiate<kModified>(
            strip(s), scores.values[s], grads.values[s], bias, p,
            [&](int i) { return of_column(shared.lse + kQueries * buffer, i); },
            [&](int i) { return of_column(shared.delta + kQueries * buffer, i); });
      });
      if (kForK) shared.grad_scores.put(grads, warp_row);
      if constexpr (kForV) grad_v.add_weighted_rows(scores, grad_out);
      if constexpr (kForK) grad_k.add_weighted_rows(grads, q);
    } else if (kForK) {
      shared.grad_scores.put(Strips<kStrips, kQueries>{}, warp_row);
    }
    if (kForK && p.grad_q_sums && __syncthreads_or(sees_any))
      shared.grad_scores.add_to_sums(p.grad_q_sums, p.padded_offset(tile, head) + query, shared.owned[0]);
  }

  const auto write = [&](const auto& sums, const Heads& tensor, float factor) FASTOPS_INLINE {
    sums.template write<T>(tensor, tile, tile.first_key + first, tile.stored_keys - first,
                           [&](int) { return Vec<float, 2>::filled(factor); });
  };
  if constexpr (kForK) write(grad_k, p.grad_k, p.factors.scale);
  if constexpr (kForV) write(grad_v, p.grad_v, kModified ? p.factors.keep : 1);
}

// At head size 256 the registers hold only one of dK and dV, so a tile takes two blocks.
template <int kHead>
constexpr int kBlocksPerKeyTile = kHead == 256 ? 2 : 1;

template <typename T, int kHead, bool kModified>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    sm80_key_gradient_kernel(const __grid_constant__ BackwardParams p, const __grid_constant__ Tiling tiling) {
  if constexpr (ptx::kHasSm80 && is_half<T>) {
    using Shared = KeyShared<T, kHead, kModified>;
    auto& shared = *dynamic_shared<Shared>();
    if (!find_tile<Side::keys, Shared::kOwned>(p, tiling, blockIdx.x / kBlocksPerKeyTile<kHead>, shared.tile)) return;
    if constexpr (kBlocksPerKeyTile<kHead> == 1) {
      sum_key_gradients<T, kHead, kModified, true, true>(shared, p);
    } else if (blockIdx.x % 2 == 0) {
      sum_key_gradients<T, kHead, kModified, true, false>(shared, p);
    } else {
      sum_key_gradients<T, kHead, kModified, false, true>(shared, p);
    }
  }
}

template <typename T, bool kModified>
void launch_backward_sm80(const Gpu& gpu, const BackwardParams& p) {
  with_head_size<kModified ? 64 : 32>(p, [&]<int kHead>(Constant<kHead>) {
    using ForQueries = QueryShared<T, kHead, kModified>;
    using ForKeys = KeyShared<T, kHead, kModified>;
    if ((p.grad_q.data && !p.grad_q_sums) || p.grad_bias.data)
      launch_over_tiles<ForQueries>(sm80_query_gradient_kernel<T, kHead, kModified>, gpu, p, Side::queries,
                                    ForQueries::kOwned);
    if (p.grad_k.data)
      launch_over_tiles<ForKeys>(sm80_key_gradient_kernel<T, kHead, kModified>, gpu, p, Side::keys, ForKeys::kOwned,
                                 kBlocksPerKeyTile<kHead>);
  });
}

}  // namespace fastops::attention
