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
  static constexpr int kStrips = kModified || kHead == 256 ? 1 : 2, kQueries = kWarps * 16 * kStrips;
  static constexpr int kKeys = kHead == 256 || (kHead == 128 && !kModified) ? 32 : 64;
  SharedTile<T, kQueries, kHead> q;
  SharedTile<T, kKeys, kHead> keys[2][2];
  Tile tile;
};

template <typename T, int kHead, bool kModified>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    sm80_forward_kernel(const __grid_constant__ Params p, const __grid_constant__ Tiling tiling) {
  if constexpr (ptx::kHasSm80 && is_half<T>) {
    using Shared = ForwardShared<T, kHead, kModified>;
    constexpr int kStrips = Shared::kStrips, kKeys = Shared::kKeys;
    auto& shared = *dynamic_shared<Shared>();
    if (!find_tile<Side::queries, Shared::kQueries>(p, tiling, blockIdx.x, shared.tile)) return;
    const Tile& tile = shared.tile;
    const int warp_row = warp_index() * 16 * kStrips, first = tile.first + warp_row;

    fetch_queries(shared.q, p.q, tile, tile.head, tile.first);
    Strips<kStrips, kHead> out;
    OnlineSoftmax<T, kModified> softmax[kStrips];
    stream_keys<Shared::kQueries>(
        shared.keys, p, tile, first, [&](int key, const auto& k, const auto& v) FASTOPS_INLINE {
          const auto strip = [&](int s) { return Strip<false>{tile, tile.head, first + 16 * s, key}; };
          float bias[kKeys / 2] = {};
          if (kModified && p.bias.data && !strip(0).template load_bias<T>(bias, p.bias)) return;

          Strips<kStrips, kKeys> scores;
          scores.add_dots(shared.q, warp_row, k);
          if (!tile.mask.allows_all(first, 16 * kStrips, key, kKeys))
            each_index<kStrips>([&](int s) FASTOPS_INLINE { strip(s).hide(scores.values[s]); });
          if constexpr (kModified) {
            to_logits(scores.values[0], p);
            each_index<kKeys / 2>([&](int i) { scores.values[0][i] += bias[i]; });
          }
          Vec<float, 2> decay[kStrips];
          each_index<kStrips>([&](int s) FASTOPS_INLINE { decay[s] = softmax[s].step(scores.values[s], p); });
          each_index<kStrips>([&](int s) FASTOPS_INLINE { rescale(out.values[s], decay[s]); });
          if constexpr (kModified) strip(0).drop(scores.values[0], p);
          out.add_weighted_rows(scores, v);
        });
    out.template write<T>(p.out, tile, tile.first_query + first, tile.mask.queries - first,
                          [&](int s) FASTOPS_INLINE { return softmax[s].finish(p, tile, first + 16 * s); });
  }
}

template <typename T, bool kModified>
void launch_forward_sm80(const Gpu& gpu, const Params& p) {
  with_head_size<kModified ? 64 : 32>(p, [&]<int kHead>(Constant<kHead>) {
    using Shared = ForwardShared<T, kHead, kModified>;
    launch_over_tiles<Shared>(sm80_forward_kernel<T, kHead, kModified>, gpu, p, Side::queries, Shared::kQueries);
  });
}

}  // namespace fastops::attention
