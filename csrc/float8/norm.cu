// Bound by memory, as the norm is: its scale saves a pass over the result.
#include "float8/norm.h"
#include "float8/quantize.h"
#include "float8/scale.cuh"
#include "norm/forward.cuh"

namespace fastops::float8 {

template <typename X, typename Residual, typename Row, Variant kVariant>
__global__ void __launch_bounds__(Row::kMaxThreads, is_plain(kVariant) ? 2 : 1)
    measured_norm_kernel(NormParams p, RowGrid grid, float* partial_scales) {
  if constexpr (ptx::kHasFloat8 && sizeof(X) > 0) {  // Only a test that depends on a type discards the body.
    normalize_rows<X, Residual, Row, kVariant>(p, grid, [&](Row& row, int64_t start, auto&& result) FASTOPS_INLINE {
      uint32_t amax = 0;
      row.each([&](Slot s) {
        const auto y = result(s);
        row.write(p.y, start, s, y);
        each_index<sizeof(y) / sizeof(float)>([&](int i) { amax = larger(amax, i < s.count ? magnitude(y[i]) : 0); });
      });
      const float largest = __uint_as_float(ptx::max_of_warp(amax));
      if ((threadIdx.y * blockDim.x + threadIdx.x) % kWarpSize > 0) return;
      const float stored = with_pointer<float>(p.y, [&]<typename Y>(Y*) { return widen(narrow<Y>(largest)); });
      raise_scale(partial_scales + blockIdx.x % kMostPartialScales, magnitude(stored));
    });
  }
}

void norm_forward(const Gpu& gpu, const NormParams& p, float* partial_scales) {
  with_mixed_types(p.x.dtype, p.residual.dtype, [&]<typename X, typename Residual>(X, Residual) {
    if constexpr (sizeof(X) <= sizeof(Residual) && sizeof(Residual) <= sizeof(float)) {
      with_forward_layout<X, Residual>(gpu, p, [&]<typename Row>(Row*, auto variant, LaunchShape shape, RowGrid grid) {
        shape.starts_early = false;  // It follows a memset.
        launch(measured_norm_kernel<X, Residual, Row, decltype(variant)::value>, gpu, shape, p, grid, partial_scales);
      });
    } else {
      throw std::invalid_argument("fastops::float8_norm: expected no float64, and the narrower addend first");
    }
  });
}

}  // namespace fastops::float8
