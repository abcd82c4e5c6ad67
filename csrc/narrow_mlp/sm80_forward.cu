// y = layer[n](activation(... activation(layer[0](x))))
//
// A warp takes 32 rows through every layer in its registers. Only x and y cross memory. Bound by that for a shallow
// network, and otherwise by each warp's reads of all the weights.
#include "narrow_mlp/warp_strips.cuh"

namespace fastops::narrow_mlp::sm80 {

template <typename T, int kWidth>
__global__ void __launch_bounds__(kStripThreads) forward_kernel(const __grid_constant__ Params p) {
  if constexpr (ptx::kHasSm80) {
    WarpStrips<T, kWidth> rows(PackedLayer<T>(p, 0).weight);
    const int last = p.network.depth - 1;
    rows.load(p.x, p.rows, p.network.layers[0].inputs);
    for (int depth = 0; depth <= last; ++depth) {
      rows.multiply(depth < last ? PackedLayer<T>(p, depth + 1).weight : nullptr, PackedLayer<T>(p, depth).bias);
      if (depth < last) rows.activate(p.network.activation);
    }
    rows.store(p.y, p.rows, p.network.layers[last].outputs);
  }
}

void forward(const Gpu& gpu, const Params& p) {
  with_strip_type(p, [&]<typename T, int kWidth>(T, Constant<kWidth>) {
    launch(forward_kernel<T, kWidth>, gpu, WarpStrips<T, kWidth>::launch_shape(p.rows), p);
  });
}

}  // namespace fastops::narrow_mlp::sm80
