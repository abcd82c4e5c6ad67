// y = activation((x - mean) * rsqrt(variance + eps) * weight + bias + residual)
//
// Mapped as in walk.cuh. Bound by memory: each operand moves once.
#include "batch_norm/affine.cuh"

namespace fastops {

template <typename W>
__global__ void __launch_bounds__(kWalkThreads, kResidentBlocks)
    batch_norm_forward_kernel(Normalization norm, WalkGrid grid, Buffer y, Signs signs) {
  const W walk(norm.shape, grid);
  const auto affine = Affine<W>::of(walk, norm);
  const auto finish = [&](Place place, const auto& x, const auto&... residual) FASTOPS_INLINE {
    auto z = (affine(x) + ... + residual);
    if (norm.activation) z = map_activated<W>(*norm.activation, z, [](int, auto at) { return at.value; });
    if (is_half<typename W::Element> && !sizeof...(residual) && y.dtype == DType::f32)
      return walk.put_wide(y, place, z);
    walk.put(y, place, z);
    if (!W::kPlanar && sizeof...(residual) && signs.bytes) walk.put(signs, place, z);
  };
  if (norm.residual) {
    walk.template sweep<From::end>(finish, norm.x, norm.residual);
  } else {
    walk.template sweep<From::end>(finish, norm.x);
  }
}

void batch_norm_forward(const Gpu& gpu, const Normalization& norm, Buffer y, Signs signs) {
  with_walk(gpu, norm.shape, norm.activation, {norm.x, y, norm.residual}, [&]<typename W>(W*, const WalkGrid& grid) {
    const WalkGrid short_grid = grid.in_short_blocks(norm.residual ? 2 : 1);
    launch(batch_norm_forward_kernel<W>, gpu, short_grid.launch_shape(), norm, short_grid, y, signs);
  });
}

}  // namespace fastops
