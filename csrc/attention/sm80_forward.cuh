// FlashAttention-2 forward on mma.sync.
//
// A block owns a tile of queries, one or two strips to a warp, and streams the keys. A running maximum and sum let each
// block's probabilities go straight from registers into the second product. Bound by the tensor cores:
// 4 * queries * keys * head size operations.
#pragma once

#include "attention/online_softmax.cuh"
#include "attention/sm80.cuh"
#include "attention/units.h"

namespace fastops::attention {

// The sizes fill the registers without spilling.
template <typename T, int kHead, bool kModified>
struct ForwardShared {
  using Warps = WarpLayout<T, kHead>;
  static constexpr int kStrips = kModified || kHead > 128 ? 1 : 2, kQueries = Warps::kDown * 16 * kStrips;
  static constexpr int kKeys = Warps::kSliced || (std::is_same_v<T, float> && kHead == 128) ? 16
                               : kStrips * kHead * sizeof(T) > 256                          ? 32
                                                                                            : 64;
  SharedTile<T, kQueries, next_power_of_two(kHead)> q;
  TilePair<T, kKeys, kHead> keys[2];
  std::conditional_t<Warps::kSliced, PartialScores, char> partial;
  Tile tile;
};

template <typename T, int kHead, bool kModified>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    sm80_forward_kernel(const __grid_constant__ Params p, const __grid_constant__ Tiling tiling) {
  if constexpr (ptx::kHasSm80) {
    using Shared = ForwardShared<T, kHead, kModified>;
    using Warps = typename Shared::Warps;
    constexpr int kStrips = Shared::kStrips, kKeys = Shared::kKeys;
    auto& shared = *dynamic_shared<Shared>();
    if (!find_tile<Side::queries, Shared::kQueries>(p, tiling, blockIdx.x, shared.tile)) return;
    const Tile& tile = shared.tile;
    const int warp_row = Warps::first_row(16 * kStrips), first = tile.first + warp_row;

    fetch_queries(shared.q, p.q, tile, tile.head, tile.first);
    Strips<kStrips, Warps::kValueCols> out;
    OnlineSoftmax<T, kModified> softmax[kStrips];
    stream_keys<Shared::kQueries>(shared.keys, p, tile, first, [&](int key, const auto& keys) FASTOPS_INLINE {
      const auto strip = [&](int s) { return Strip<false>{tile, tile.head, first + 16 * s, key}; };
      float bias[kKeys / 2] = {};
      if (kModified && p.bias.data && !strip(0).template load_bias<T>(bias, p.bias)) return;

      Strips<kStrips, kKeys> scores;
      scores.template add_dots<Warps::kKeyCols>(Warps::slice_of(shared.q), warp_row, Warps::slice_of(keys.qk));
      if constexpr (Warps::kSliced) {
        shared.partial.put(scores.values[0]);
        __syncthreads();
        shared.partial.sum_into(scores.values[0]);
      }
      if (!tile.mask.allows_all(first, 16 * kStrips, key, kKeys))
        each_index<kStrips>([&](int s) FASTOPS_INLINE { strip(s).hide(scores.values[s]); });
      if constexpr (kModified) to_logits<T>(scores.values[0], p, bias);
      Vec<float, 2> decay[kStrips];
      each_index<kStrips>([&](int s) FASTOPS_INLINE { decay[s] = softmax[s].step(scores.values[s], p); });
      each_index<kStrips>([&](int s) FASTOPS_INLINE { rescale(out.values[s], decay[s]); });
      if constexpr (kModified) strip(0).drop(scores.values[0], p);
      out.add_weighted_rows(scores, Warps::slice_of(keys.vo));
    });
    out.template write<T>(p.out, tile, tile.first_query + first, Warps::first_col(), tile.mask.queries - first,
                          [&](int s) FASTOPS_INLINE { return softmax[s].finish(p, tile, first + 16 * s); });
  }
}

template <typename T, bool kModified>
void launch_forward_sm80(const Gpu& gpu, const Params& p) {
  with_head_size<T, kModified>(p, [&]<int kHead>(Constant<kHead>) {
    using Shared = ForwardShared<T, kHead, kModified>;
    launch_over_tiles<Shared>(sm80_forward_kernel<T, kHead, kModified>, gpu, p, Side::queries, Shared::kQueries);
  });
}

}  // namespace fastops::attention
