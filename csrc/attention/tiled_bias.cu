// Copies a bias into tiles, and its gradient out of them. A warp takes a block. Bound by memory.
#include "attention/scores.cuh"
#include "common/runtime/launch.cuh"

namespace fastops::attention {

constexpr int kTilingWarps = 8;

// Calls visit(strip, offset) for the warp's block, if it has one.
template <bool kTransposed, typename Visit>
FASTOPS_DEVICE void with_block(const Params& p, Visit&& visit) {
  const TiledBias& tiles = p.tiled_bias;
  const int offset = (blockIdx.x * kTilingWarps + warp_index()) * TiledBias::kBlockSize;
  if (offset >= tiles.size()) return;
  const auto index = [&](int dim) { return tiles.strides[dim] ? offset / tiles.strides[dim] % tiles.counts[dim] : 0; };
  const Sequence sample{{p.sequences.queries, p.sequences.keys}, index(0)};
  visit(Strip<kTransposed>{sample, index(1), 16 * index(2), 16 * index(3)}, offset);
}

// Also zeroes the tiles of the gradient.
template <typename T, bool kTransposed>
__global__ void tile_bias_kernel(const __grid_constant__ Params p) {
  with_block<kTransposed>(p, [&](const Strip<kTransposed>& strip, int offset) FASTOPS_INLINE {
    float values[8];
    strip.template load_bias<T>(values, p.bias);
    each_index<2>([&](int run) {
      const int place = offset + place_in_block(4 * run);
      store_aligned(p.tiled_bias.values + place,
                    pack<float>(Vec<float, 4>::from([&](int i) { return values[4 * run + i]; })));
      if (p.tiled_bias.grads) store_aligned(p.tiled_bias.grads + place, Packed<float, 4>{});
    });
  });
}

// It adds, since a bias that is broadcast along queries or keys has 16 sums for each element.
__global__ void untile_bias_gradient_kernel(const __grid_constant__ BackwardParams p) {
  with_block<true>(p, [&](const Strip<true>& strip, int offset) FASTOPS_INLINE {
    float sums[8];
    load_block(sums, p.tiled_bias.grads + offset);
    strip.add_to(p.grad_bias, sums);
  });
}

static LaunchShape over_blocks(const TiledBias& tiles) {
  return {.blocks = ceil_div(tiles.size() / TiledBias::kBlockSize, kTilingWarps), .threads = kTilingWarps * kWarpSize};
}

void tile_bias(const Gpu& gpu, const Params& p, bool transposed) {
  with_half_type(p.dtype, [&]<typename T>(T) {
    launch(transposed ? tile_bias_kernel<T, true> : tile_bias_kernel<T, false>, gpu, over_blocks(p.tiled_bias), p);
  });
}

void untile_bias_gradient(const Gpu& gpu, const BackwardParams& p) {
  launch(untile_bias_gradient_kernel, gpu, over_blocks(p.tiled_bias), p);
}

}  // namespace fastops::attention
