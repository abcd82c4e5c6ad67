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
template <Side kSide, typename T, int kHead, bool kModified>
struct BackwardShared {
  // The sizes fill the registers without spilling.
  static constexpr int streamed_rows() {
    if (kSide == Side::keys) return kHead > 128 ? 16 : kHead == 32 ? 64 : 32;
    return kHead == 256 ? 16 : kHead >= 128 || kModified ? 32 : 64;
  }
  static constexpr int kStrips = kModified || kHead > (kSide == Side::keys ? 64 : 128) ? 1 : 2;
  static constexpr int kWarpRows = 16 * kStrips, kOwned = kWarps * kWarpRows, kStreamed = streamed_rows();

  TilePair<T, kOwned, kHead> owned;
  TilePair<T, kStreamed, kHead> streamed[2];
  static constexpr int kTerms = kSide == Side::queries ? kOwned : 2 * kStreamed;
  alignas(16) float lse[kTerms], delta[kTerms];
  std::conditional_t<kSide == Side::keys, ScoreGradients<T, kOwned, kStreamed>, char> grad_scores;
  Tile tile;

  // Starts loading those of kCount queries. Past the sequence's end they are zeros, like Q and dO.
  template <int kCount>
  FASTOPS_DEVICE void fetch_terms(int place, const BackwardParams& p, int head, int query) {
    if (threadIdx.x >= kCount / 2) return;
    const int part = threadIdx.x / 2 * 4;
    const float* source =
        static_cast<const float*>(threadIdx.x % 2 ? p.row_delta : p.row_lse) + p.padded_offset(tile, head);
    ptx::copy_async(ptx::shared_address((threadIdx.x % 2 ? delta : lse) + place + part), source + query + part,
                    query + part < tile.mask.queries ? 16 : 0);
  }
};

template <typename T, int kHead, bool kModified>
using QueryShared = BackwardShared<Side::queries, T, kHead, kModified>;
template <typename T, int kHead, bool kModified>
using KeyShared = BackwardShared<Side::keys, T, kHead, kModified>;

// Turns Q K^T into P, and dO V^T into dS. With a bias, that becomes its gradient.
template <bool kModified, bool kTransposed, int N, typename Lse, typename Delta>
FASTOPS_DEVICE void differentiate(const Strip<kTransposed>& strip, float (&scores)[N], float (&grads)[N], float* bias,
                                  const BackwardParams& p, const SplitLse<float>* split, Lse&& lse, Delta&& delta) {
  if constexpr (kModified) {
    strip.differentiate(scores, grads, bias, p, split, lse, delta);
  } else {
    if (split) strip.subtract_split_lse(scores, split);
    each_index<N>([&](int i) {
      scores[i] = ptx::exp2_approx(fmaf(scores[i], p.factors.scale_log2, -lse(i)));
      grads[i] = scores[i] * (grads[i] - delta(i));
    });
  }
}

// For a block that owns queries. Calls visit(strip, dS, the gradient of the logits, K) for each block of keys that the
// warp sees. The third is there only if kModified.
template <typename T, int kHead, bool kModified, typename Shared, typename Visit>
FASTOPS_DEVICE void stream_score_gradients(Shared& shared, const BackwardParams& p, Visit&& visit) {
  constexpr int kStrips = Shared::kStrips, kKeys = Shared::kStreamed;
  const Tile& tile = shared.tile;
  const int warp_row = warp_index() * Shared::kWarpRows, first = tile.first + warp_row;

  fetch_queries(shared.owned.qk, p.q, tile, tile.head, tile.first);
  fetch_queries(shared.owned.vo, p.grad_out, tile, tile.head, tile.first);
  shared.template fetch_terms<Shared::kOwned>(0, p, tile.head, tile.first);
  stream_keys<Shared::kOwned>(
      shared.streamed, p, tile, first, [&](int key, const auto& k, const auto& v) FASTOPS_INLINE {
        const auto strip = [&](int s) { return Strip<false>{tile, tile.head, first + 16 * s, key}; };
        float bias[kKeys / 2] = {};
        if (kModified && p.bias.data && !strip(0).template load_bias<T>(bias, p.bias)) return;

        Strips<kStrips, kKeys> scores, grads;
        scores.template add_dots<kHead>(shared.owned.qk, warp_row, k);
        if (!tile.mask.allows_all(first, Shared::kWarpRows, key, kKeys))
          each_index<kStrips>([&](int s) FASTOPS_INLINE { strip(s).hide(scores.values[s]); });
        grads.template add_dots<value_size_for(kHead)>(shared.owned.vo, warp_row, v);
        each_index<kStrips>([&](int s) FASTOPS_INLINE {
          const auto row = [&](int i) { return warp_row + 16 * s + accumulator_row(i); };
          differentiate<kModified>(
              strip(s), scores.values[s], grads.values[s], bias, p, split_lse_if(shared.lse[0], p, tile, tile.head),
              [&](int i) { return shared.lse[row(i)]; }, [&](int i) { return shared.delta[row(i)]; });
        });
        visit(strip(0), grads, bias, k);
      });
}

template <typename T, int kHead, bool kModified>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    sm80_query_gradient_kernel(const __grid_constant__ BackwardParams p, const __grid_constant__ Tiling tiling) {
  if constexpr (ptx::kHasSm80 && is_half<T>) {
    using Shared = QueryShared<T, kHead, kModified>;
    auto& shared = *dynamic_shared<Shared>();
    if (!find_tile<Side::queries, Shared::kOwned>(p, tiling, blockIdx.x, shared.tile)) return;
    Strips<Shared::kStrips, kHead> grad_q;
    stream_score_gradients<T, kHead, kModified>(
        shared, p, [&](const auto& strip, const auto& grads, const auto& grad_logits, const auto& k) FASTOPS_INLINE {
          if (kModified && p.grad_bias.data) strip.add_to(p.grad_bias, grad_logits);
          if (!kModified || p.grad_q.data) grad_q.add_weighted_rows(grads, k);
        });
    if (!p.grad_q.data) return;
    const Tile& tile = shared.tile;
    const int first = tile.first + warp_index() * Shared::kWarpRows;
    grad_q.template write<T>(p.grad_q, tile, tile.first_query + first, tile.mask.queries - first,
                             [&](int) { return Vec<float, 2>::filled(p.factors.scale); });
  }
}

// Corrects delta in the tiles that see too many keys to trust it.
template <typename T, int kHead, bool kModified>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    sm80_delta_kernel(const __grid_constant__ BackwardParams p, const __grid_constant__ Tiling tiling) {
  if constexpr (ptx::kHasSm80 && is_half<T>) {
    using Shared = QueryShared<T, kHead, kModified>;
    auto& shared = *dynamic_shared<Shared>();
    if (!find_tile<Side::queries, Shared::kOwned>(p, tiling, blockIdx.x, shared.tile)) return;
    const Tile& tile = shared.tile;
    if (!drifts(p.dtype, tile.mask.key_end(tile.first, Shared::kOwned) - tile.mask.key_begin(tile.first))) return;
    Vec<float, 2> sums[Shared::kStrips] = {};
    stream_score_gradients<T, kHead, kModified>(
        shared, p, [&](const auto&, const auto& grads, const auto& grad_logits, const auto&) FASTOPS_INLINE {
          grads.each([&](int s, int i) { sums[s][half_of(i)] += kModified ? grad_logits[i] : grads.values[s][i]; });
        });
    float* delta = static_cast<float*>(p.row_delta) + p.padded_offset(tile, tile.head);
    each_index<2 * Shared::kStrips>([&](int i) {
      const float sum = reduce_lanes<Sum>(sums[i / 2][i % 2], 4);
      const int query = tile.first + warp_index() * Shared::kWarpRows + 16 * (i / 2) + accumulator_row(2 * i);
      if (threadIdx.x % 4 == 0 && query < tile.mask.queries)
        delta[query] = corrected_delta(p, tile, query, delta[query], sum);
    });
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
    fetch_queries(shared.streamed[buffer].qk, p.q, tile, next_head, next_query);
    fetch_queries(shared.streamed[buffer].vo, p.grad_out, tile, next_head, next_query);
    shared.template fetch_terms<kQueries>(kQueries * buffer, p, next_head, next_query);
    ptx::commit_copies();
  };
  if (next_query < query_end) {
    fetch_keys(shared.owned.qk, p.k, tile, tile.head, tile.first);
    if (kForK) fetch_keys(shared.owned.vo, p.v, tile, tile.head, tile.first);
    fetch(0);
  }

  // Where registers are left, V stays in them.
  constexpr bool kHolds = kHead == 128 && !kModified;
  uint32_t held[kHead / 16][kStrips][4];
  if constexpr (kHolds) {
    ptx::await_copies<0>();
    __syncthreads();
    each_index<kHead / 16>([&](int k) { shared.owned.vo.load_a(held[k][0], warp_row, 16 * k); });
  }
  Strips<kStrips, kHead> grad_k;
  Strips<kStrips, value_size_for(kHead)> grad_v;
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
      const auto& q = shared.streamed[buffer].qk;
      const auto& grad_out = shared.streamed[buffer].vo;
      Strips<kStrips, kQueries> scores, grads;
      scores.template add_dots<kHead>(shared.owned.qk, warp_row, q);
      if (!mask.allows_all(query, kQueries, first, Shared::kWarpRows))
        each_index<kStrips>([&](int s) FASTOPS_INLINE { strip(s).hide(scores.values[s]); });
      if constexpr (kHolds)
        grads.add_dots(held, grad_out);
      else if constexpr (kForK)
        grads.template add_dots<value_size_for(kHead)>(shared.owned.vo, warp_row, grad_out);
      each_index<kStrips>([&](int s) FASTOPS_INLINE {
        differentiate<kModified>(
            strip(s), scores.values[s], grads.values[s], bias, p,
            split_lse_if(shared.lse[kQueries * buffer], p, tile, head),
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
      shared.grad_scores.template add_to_sums<kHead>(p.grad_q_sums, p.padded_offset(tile, head) + query,
                                                     shared.owned.qk);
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
void launch_delta_sm80(const Gpu& gpu, const BackwardParams& p) {
  with_head_size<64>(p, [&]<int kHead>(Constant<kHead>) {
    using Shared = QueryShared<T, kHead, kModified>;
    launch_over_tiles<Shared>(sm80_delta_kernel<T, kHead, kModified>, gpu, p, Side::queries, Shared::kOwned);
  });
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
