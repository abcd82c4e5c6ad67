// FlashAttention-2 backward on mma.sync. With P = exp(scale * Q K^T - lse):
//   dS = P * (dO V^T - delta),  dQ = scale * dS K,  dK = scale * dS^T Q,  dV = P^T dO
//
// The key kernel owns keys and streams queries, for dK and dV. It forms the transposed scores, so that P and dS go from
// registers into those products. For dQ, dS passes through shared memory, and the result is added to float32 sums.
//
// The query kernel owns queries and streams keys. It takes over dQ where that must repeat exactly, or where the bias
// has a gradient, at the cost of forming the scores twice. Floats and wide heads always use it. Both are bound by
// ldmatrix on Hopper.
//
// The rounding of lse scales a whole row of P, by more than float32 allows. There the query kernel adds up each row,
// and both kernels divide by that sum.
#pragma once

#include "attention/sm80_query_sums.cuh"
#include "attention/units.h"

namespace fastops::attention {

// A block keeps two tiles of its own rows, and double-buffers two tiles of the other side's.
template <Side kSide, typename T, int kHead, bool kModified>
struct BackwardShared {
  using Warps = WarpLayout<T, kHead>;

  // The sizes fill the registers without spilling, or else the shared memory.
  static constexpr int streamed_rows() {
    if (kHead * sizeof(T) >= 512) return 16;
    if (kSide == Side::keys) return kHead > 128 ? 16 : kHead == 32 && !kModified ? 64 : 32;
    return kHead >= 128 || kModified ? 32 : 64;
  }
  static constexpr int kStrips = kModified || kHead > (kSide == Side::keys ? 64 : 128) ? 1 : 2;
  static constexpr int kWarpRows = 16 * kStrips, kOwned = Warps::kDown * kWarpRows, kStreamed = streamed_rows();
  static constexpr bool kSumsGradQ = kSide == Side::keys && is_half<T> && !Warps::kSliced;
  // The block's own dO or V stays in registers where some are left, or where partial scores need its shared memory.
  static constexpr bool kHolds = Warps::kSliced || (kSide == Side::keys && kHead == 128 && !kModified);
  static constexpr int kFragments = Warps::kValueCols * sizeof(T) / 32;
  using Held = uint32_t[kFragments][kStrips][4];
  using Scores = Strips<kStrips, kStreamed>;

  TilePair<T, kOwned, kHead> owned;
  TilePair<T, kStreamed, kHead> streamed[2];
  static constexpr int kTerms = kSide == Side::queries ? kOwned : 2 * kStreamed;
  static constexpr bool kRenormalizes = std::is_same_v<T, float>, kHasShortfall = kRenormalizes && kSide == Side::keys;
  alignas(16) float lse[kTerms], delta[kTerms], shortfall[kHasShortfall ? kTerms : 4];
  std::conditional_t<kSumsGradQ, ScoreGradients<T, kOwned, kStreamed>, char> grad_scores;
  Tile tile;

  static FASTOPS_DEVICE int first_row() { return Warps::first_row(kWarpRows); }

  // Waits for the copies that have been committed.
  FASTOPS_DEVICE void hold(Held& held, int warp_row) const {
    ptx::await_copies<0>();
    __syncthreads();
    each_index<kFragments>([&](int k) {
      ptx::load_matrices<false>(held[k][0], Warps::slice_of(owned.vo).address_of_a(warp_row, k * 32 / sizeof(T)));
    });
  }

  // Completes the two products of a warp that has only a slice of the columns.
  FASTOPS_DEVICE void sum_slices(Scores& scores, Scores& grads) {
    static_assert(2 * sizeof(PartialScores) <= sizeof(owned.vo));
    auto* partial = reinterpret_cast<PartialScores*>(&owned.vo);
    partial[0].put(scores.values[0]), partial[1].put(grads.values[0]);
    __syncthreads();
    partial[0].sum_into(scores.values[0]), partial[1].sum_into(grads.values[0]);
  }

  // scores = Q K^T and grads = dO V^T, or for keys their transposes. Calls hide() as soon as the first is whole.
  template <bool kNeedsGrads, typename Hide>
  FASTOPS_DEVICE void multiply(Scores& scores, Scores& grads, const TilePair<T, kStreamed, kHead>& other,
                               const Held& held, int warp_row, Hide&& hide) {
    scores.template add_dots<Warps::kKeyCols, kSide == Side::keys>(Warps::slice_of(owned.qk), warp_row,
                                                                   Warps::slice_of(other.qk));
    if constexpr (!Warps::kSliced) hide();
    if constexpr (kHolds)
      grads.add_dots(held, Warps::slice_of(other.vo));
    else if constexpr (kNeedsGrads)
      grads.template add_dots<Warps::kValueCols>(owned.vo, warp_row, other.vo);
    if constexpr (Warps::kSliced) sum_slices(scores, grads), hide();
  }

  // Starts loading the lse and delta of kCount queries. Past the sequence's end they are zeros, like Q and dO.
  template <int kCount>
  FASTOPS_DEVICE void fetch_terms(int place, const BackwardParams& p, int head, int query) {
    if (threadIdx.x >= kCount / 2) return;
    const int part = threadIdx.x / 2 * 4;
    const float* source =
        static_cast<const float*>(threadIdx.x % 2 ? p.row_delta : p.row_lse) + p.padded_offset(tile, head);
    ptx::copy_async(ptx::shared_address((threadIdx.x % 2 ? delta : lse) + place + part), source + query + part,
                    query + part < tile.mask.queries ? 16 : 0);
    if (!kHasShortfall || threadIdx.x % 2) return;
    if (p.row_shortfall) source = p.row_shortfall + p.padded_offset(tile, head);
    ptx::copy_async(ptx::shared_address(shortfall + place + part), source + query + part,
                    p.row_shortfall && query + part < tile.mask.queries ? 16 : 0);
  }
};

template <typename T, int kHead, bool kModified>
using QueryShared = BackwardShared<Side::queries, T, kHead, kModified>;
template <typename T, int kHead, bool kModified>
using KeyShared = BackwardShared<Side::keys, T, kHead, kModified>;

// Turns Q K^T into P, and dO V^T into dS. With a bias, that becomes its gradient.
template <typename T, bool kModified, bool kTransposed, int N, typename Lse, typename Delta, typename Adjust>
FASTOPS_DEVICE void differentiate(const Strip<kTransposed>& strip, float (&scores)[N], float (&grads)[N], float* bias,
                                  const BackwardParams& p, const SplitLse<float>* split, Lse&& lse, Delta&& delta,
                                  Adjust&& adjust) {
  if constexpr (kModified) {
    strip.template differentiate<T>(scores, grads, bias, p, split, lse, delta, adjust);
  } else {
    if (split) strip.subtract_split_lse(scores, split);
    each_index<N>([&](int i) {
      scores[i] = ptx::exp2_approx(fmaf(scores[i], p.factors.scale_log2, -lse(i)));
      grads[i] = scores[i] * (grads[i] - delta(i));
    });
  }
}

// For a block that owns queries. Calls visit(strip, dS, the gradient of the logits, K) for each block of keys that the
// warp sees. The third is there only if kModified. In float32, it returns the sums of the thread's probabilities.
template <typename T, bool kModified, typename Shared, typename Visit>
FASTOPS_DEVICE Vec<double, 2> stream_score_gradients(Shared& shared, const BackwardParams& p, Visit&& visit) {
  constexpr int kStrips = Shared::kStrips, kKeys = Shared::kStreamed;
  const Tile& tile = shared.tile;
  const int warp_row = Shared::first_row(), first = tile.first + warp_row;

  fetch_queries(shared.owned.qk, p.q, tile, tile.head, tile.first);
  fetch_queries(shared.owned.vo, p.grad_out, tile, tile.head, tile.first);
  shared.template fetch_terms<Shared::kOwned>(0, p, tile.head, tile.first);
  typename Shared::Held held;
  if constexpr (Shared::kHolds) ptx::commit_copies(), shared.hold(held, warp_row);
  Vec<double, 2> totals = {};
  stream_keys<Shared::kOwned>(shared.streamed, p, tile, first, [&](int key, const auto& keys) FASTOPS_INLINE {
    const auto strip = [&](int s) { return Strip<false>{tile, tile.head, first + 16 * s, key}; };
    float bias[kKeys / 2] = {};
    if (kModified && p.bias.data && !strip(0).template load_bias<T>(bias, p.bias)) return;

    Strips<kStrips, kKeys> scores, grads;
    shared.template multiply<true>(scores, grads, keys, held, warp_row, [&]() FASTOPS_INLINE {
      if (!tile.mask.allows_all(first, Shared::kWarpRows, key, kKeys))
        each_index<kStrips>([&](int s) FASTOPS_INLINE { strip(s).hide(scores.values[s]); });
    });
    Vec<float, 2> block = {};
    each_index<kStrips>([&](int s) FASTOPS_INLINE {
      const auto row = [&](int i) { return warp_row + 16 * s + accumulator_row(i); };
      differentiate<T, kModified>(
          strip(s), scores.values[s], grads.values[s], bias, p, split_lse_if(shared.lse[0], p, tile, tile.head),
          [&](int i) { return shared.lse[row(i)]; }, [&](int i) { return shared.delta[row(i)]; },
          [&](int i, float probability) { return block[half_of(i)] += probability, probability; });
    });
    if constexpr (Shared::kRenormalizes) totals += Vec<double, 2>{block[0], block[1]};
    visit(strip(0), grads, bias, Shared::Warps::slice_of(keys.qk));
  });
  return totals;
}

// Saves the shortfalls of a thread's two rows, and returns them. A row that lacks more than rounding sees no key, or
// has a split lse.
FASTOPS_DEVICE Vec<float, 2> save_shortfalls(const BackwardParams& p, const Tile& tile, int first,
                                             Vec<double, 2> totals, bool writes) {
  return Vec<float, 2>::from([&](int half) {
    const int query = first + accumulator_row(2 * half), last = tile.mask.queries - 1;
    const float lse = static_cast<const float*>(p.lse)[p.lse_offset(tile, tile.head) + smaller(query, last)];
    const float lack = 1 - reduce_lanes<Sum>(totals[half], 4) - fast_exp(sink_of<float>(p, tile.head) - lse);
    const float shortfall = fabsf(lack) < 1e-5f && !is_distant<float>(lse) ? lack : 0;
    if (writes && threadIdx.x % 4 == 0 && (query & -kTightPadding) <= last)
      p.row_shortfall[p.padded_offset(tile, tile.head) + query] = shortfall;
    return shortfall;
  });
}

template <typename T, int kHead, bool kModified>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    sm80_query_gradient_kernel(const __grid_constant__ BackwardParams p, const __grid_constant__ Tiling tiling) {
  if constexpr (ptx::kHasSm80) {
    using Shared = QueryShared<T, kHead, kModified>;
    auto& shared = *dynamic_shared<Shared>();
    if (!find_tile<Side::queries, Shared::kOwned>(p, tiling, blockIdx.x, shared.tile)) return;
    using Warps = typename Shared::Warps;
    Strips<Shared::kStrips, Warps::kKeyCols> grad_q;
    const Vec<double, 2> totals = stream_score_gradients<T, kModified>(
        shared, p, [&](const auto& strip, const auto& grads, const auto& grad_logits, const auto& k) FASTOPS_INLINE {
          if (kModified && p.grad_bias.data && Warps::leads()) {
            if (!is_half<T> && p.grad_bias.element_bytes == sizeof(double))
              strip.template add_to<double>(p.grad_bias, grad_logits);
            else
              strip.add_to(p.grad_bias, grad_logits);
          }
          if (!kModified || p.grad_q.data) grad_q.add_weighted_rows(grads, k);
        });
    const Tile& tile = shared.tile;
    const int first = tile.first + Shared::first_row();
    auto factors = Vec<float, 2>::filled(p.factors.scale);
    if constexpr (Shared::kRenormalizes) factors += factors * save_shortfalls(p, tile, first, totals, Warps::leads());
    if (!p.grad_q.data) return;
    grad_q.template write<T>(p.grad_q, tile, tile.first_query + first, Warps::first_col(), tile.mask.queries - first,
                             [&](int) { return factors; });
  }
}

// Corrects delta in the tiles that see too many keys to trust it.
template <typename T, int kHead, bool kModified>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    sm80_delta_kernel(const __grid_constant__ BackwardParams p, const __grid_constant__ Tiling tiling) {
  if constexpr (ptx::kHasSm80) {
    using Shared = QueryShared<T, kHead, kModified>;
    auto& shared = *dynamic_shared<Shared>();
    if (!find_tile<Side::queries, Shared::kOwned>(p, tiling, blockIdx.x, shared.tile)) return;
    const Tile& tile = shared.tile;
    if (!drifts(p.dtype, tile.mask.key_end(tile.first, Shared::kOwned) - tile.mask.key_begin(tile.first))) return;
    Vec<float, 2> sums[Shared::kStrips] = {};
    stream_score_gradients<T, kModified>(
        shared, p, [&](const auto&, const auto& grads, const auto& grad_logits, const auto&) FASTOPS_INLINE {
          grads.each([&](int s, int i) { sums[s][half_of(i)] += kModified ? grad_logits[i] : grads.values[s][i]; });
        });
    float* delta = static_cast<float*>(p.row_delta) + p.padded_offset(tile, tile.head);
    each_index<2 * Shared::kStrips>([&](int i) {
      const float sum = reduce_lanes<Sum>(sums[i / 2][i % 2], 4);
      const int query = tile.first + Shared::first_row() + 16 * (i / 2) + accumulator_row(2 * i);
      if (Shared::Warps::leads() && threadIdx.x % 4 == 0 && query < tile.mask.queries)
        delta[query] = corrected_delta(p, tile, query, delta[query], sum);
    });
  }
}

// The block walks every query head of its group, so no other block adds to its rows.
template <typename T, int kHead, bool kModified, bool kForK, bool kForV, typename Shared>
FASTOPS_DEVICE void sum_key_gradients(Shared& shared, const BackwardParams& p) {
  using Warps = typename Shared::Warps;
  constexpr int kStrips = Shared::kStrips, kQueries = Shared::kStreamed;
  const Tile& tile = shared.tile;
  const Mask& mask = tile.mask;
  const int warp_row = Shared::first_row(), first = tile.first + warp_row;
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

  typename Shared::Held held;
  if constexpr (Shared::kHolds) shared.hold(held, warp_row);
  Strips<kStrips, Warps::kKeyCols> grad_k;
  Strips<kStrips, Warps::kValueCols> grad_v;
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
      const auto& queries = shared.streamed[buffer];
      Strips<kStrips, kQueries> scores, grads;
      shared.template multiply<kForK>(scores, grads, queries, held, warp_row, [&]() FASTOPS_INLINE {
        if (!mask.allows_all(query, kQueries, first, Shared::kWarpRows))
          each_index<kStrips>([&](int s) FASTOPS_INLINE { strip(s).hide(scores.values[s]); });
      });
      each_index<kStrips>([&](int s) FASTOPS_INLINE {
        differentiate<T, kModified>(
            strip(s), scores.values[s], grads.values[s], bias, p,
            split_lse_if(shared.lse[kQueries * buffer], p, tile, head),
            [&](int i) { return of_column(shared.lse + kQueries * buffer, i); },
            [&](int i) { return of_column(shared.delta + kQueries * buffer, i); },
            [&](int i, float probability) {
              if constexpr (!Shared::kHasShortfall) return probability;
              return fmaf(probability, of_column(shared.shortfall + kQueries * buffer, i), probability);
            });
      });
      if constexpr (kForK && Shared::kSumsGradQ) shared.grad_scores.put(grads, warp_row);
      if constexpr (kForV) grad_v.template add_weighted_rows<true>(scores, Warps::slice_of(queries.vo));
      // Otherwise ptxas overlaps the two products of split floats, and spills on Ampere.
      if constexpr (std::is_same_v<T, float> && kHead == 64) __syncwarp();
      if constexpr (kForK) grad_k.add_weighted_rows(grads, Warps::slice_of(queries.qk));
    } else if constexpr (kForK && Shared::kSumsGradQ) {
      shared.grad_scores.put(Strips<kStrips, kQueries>{}, warp_row);
    }
    if constexpr (kForK && Shared::kSumsGradQ) {
      if (p.grad_q_sums && __syncthreads_or(sees_any))
        shared.grad_scores.template add_to_sums<kHead>(p.grad_q_sums, p.padded_offset(tile, head) + query,
                                                       shared.owned.qk);
    }
  }

  const auto write = [&](const auto& sums, const Heads& tensor, float factor) FASTOPS_INLINE {
    sums.template write<T>(tensor, tile, tile.first_key + first, Warps::first_col(), tile.stored_keys - first,
                           [&](int) { return Vec<float, 2>::filled(factor); });
  };
  if constexpr (kForK) write(grad_k, p.grad_k, p.factors.scale);
  if constexpr (kForV) write(grad_v, p.grad_v, kModified ? p.factors.keep : 1);
}

// With 256 columns to a warp, or 128 of split floats, the registers hold only one of dK and dV. A tile then takes two
// blocks.
template <typename T, int kHead>
constexpr int kBlocksPerKeyTile = WarpLayout<T, kHead>::kKeyCols == (std::is_same_v<T, float> ? 128 : 256) ? 2 : 1;

template <typename T, int kHead, bool kModified>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    sm80_key_gradient_kernel(const __grid_constant__ BackwardParams p, const __grid_constant__ Tiling tiling) {
  if constexpr (ptx::kHasSm80) {
    using Shared = KeyShared<T, kHead, kModified>;
    auto& shared = *dynamic_shared<Shared>();
    if (!find_tile<Side::keys, Shared::kOwned>(p, tiling, blockIdx.x / kBlocksPerKeyTile<T, kHead>, shared.tile))
      return;
    if constexpr (kBlocksPerKeyTile<T, kHead> == 1) {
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
  with_head_size<T, kModified>(p, [&]<int kHead>(Constant<kHead>) {
    using Shared = QueryShared<T, kHead, kModified>;
    launch_over_tiles<Shared>(sm80_delta_kernel<T, kHead, kModified>, gpu, p, Side::queries, Shared::kOwned);
  });
}

template <typename T, bool kModified>
void launch_backward_sm80(const Gpu& gpu, const BackwardParams& p) {
  with_head_size<T, kModified>(p, [&]<int kHead>(Constant<kHead>) {
    using ForQueries = QueryShared<T, kHead, kModified>;
    using ForKeys = KeyShared<T, kHead, kModified>;
    if ((p.grad_q.data && !p.grad_q_sums) || p.grad_bias.data)
      launch_over_tiles<ForQueries>(sm80_query_gradient_kernel<T, kHead, kModified>, gpu, p, Side::queries,
                                    ForQueries::kOwned);
    if (p.grad_k.data)
      launch_over_tiles<ForKeys>(sm80_key_gradient_kernel<T, kHead, kModified>, gpu, p, Side::keys, ForKeys::kOwned,
                                 kBlocksPerKeyTile<T, kHead>);
  });
}

}  // namespace fastops::attention
