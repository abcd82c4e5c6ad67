// y = layer[n](activation(... activation(layer[0](x))))
//
// A warp takes 16 rows through every layer in its registers, with no shared memory and no barrier. Only x and y cross
// memory. Bound by that for a shallow network, and otherwise by L1, from which each warp reads all the weights.
#include "common/runtime/launch.cuh"
#include "narrow_mlp/strip.cuh"

namespace fastops::narrow_mlp::sm80 {

constexpr int kWarps = 4;

template <typename T, int kWidth>
__global__ void __launch_bounds__(kWarps* kWarpSize) forward_kernel(const __grid_constant__ Params p) {
  if constexpr (ptx::kHasSm80) {
    const int64_t first = 16 * (int64_t{blockIdx.x} * kWarps + warp_index());
    if (first >= p.rows) return;
    const int last = p.network.depth - 1;
    Strip<T, kWidth> strip;
    strip.load(p.x, first, p.rows, p.network.layers[0].inputs);
    for (int depth = 0; depth <= last; ++depth) {
      strip = strip.through_layer(p, depth);
      if (depth < last) strip.activate(p.network.activation);
    }
    strip.store(p.y, first, p.rows, p.network.layers[last].outputs);
  }
}

void forward(const Gpu& gpu, const Params& p) {
  with_strip_type(p, [&]<typename T, int kWidth>(T, Constant<kWidth>) {
    launch(forward_kernel<T, kWidth>, gpu, {.blocks = ceil_div(p.rows, 16 * kWarps), .threads = kWarps * kWarpSize}, p);
  });
}

}  // namespace fastops::narrow_mlp::sm80
