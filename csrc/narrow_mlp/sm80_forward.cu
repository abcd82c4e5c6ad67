// y = layer[n](activation(... activation(layer[0](x))))
//
// A warp takes 32 rows through every layer in its registers, with no shared memory and no barrier. Only x and y cross
// memory. Bound by that for a shallow network, and otherwise by L1, from which each warp reads all the weights.
#include "common/runtime/launch.cuh"
#include "narrow_mlp/strip.cuh"

namespace fastops::narrow_mlp::sm80 {

constexpr int kWarps = 4, kStrips = 2, kWarpRows = 16 * kStrips;

template <typename T, int kWidth>
__global__ void __launch_bounds__(kWarps* kWarpSize) forward_kernel(const __grid_constant__ Params p) {
  if constexpr (ptx::kHasSm80) {
    const int64_t first = kWarpRows * (int64_t{blockIdx.x} * kWarps + warp_index());
    if (first >= p.rows) return;
    const int last = p.network.depth - 1;
    Strip<T, kWidth> strips[kStrips];
    const auto each_strip = [&](auto&& visit) FASTOPS_INLINE {
      static_for<kStrips>([&](auto s) FASTOPS_INLINE { visit(strips[s], first + 16 * s); });
    };
    each_strip([&](auto& strip, int64_t row)
                   FASTOPS_INLINE { strip.load(p.x, row, p.rows, p.network.layers[0].inputs); });
    for (int depth = 0; depth <= last; ++depth) {
      Strip<T, kWidth>::pass_layer(strips, p, depth);
      if (depth < last) each_strip([&](auto& strip, int64_t) FASTOPS_INLINE { strip.activate(p.network.activation); });
    }
    each_strip([&](auto& strip, int64_t row)
                   FASTOPS_INLINE { strip.store(p.y, row, p.rows, p.network.layers[last].outputs); });
  }
}

void forward(const Gpu& gpu, const Params& p) {
  with_strip_type(p, [&]<typename T, int kWidth>(T, Constant<kWidth>) {
    launch(forward_kernel<T, kWidth>, gpu,
           {.blocks = ceil_div(p.rows, kWarpRows * kWarps), .threads = kWarps * kWarpSize}, p);
  });
}

}  // namespace fastops::narrow_mlp::sm80
