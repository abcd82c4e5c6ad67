// From a call's dtypes to its unit, and the second stage of the parameters' gradients.
#include "common/column_sum.cuh"
#include "norm/units.h"

namespace fastops {

void norm_forward(const Gpu& gpu, const NormParams& p) {
  with_mixed_types(p.x.dtype, p.residual.dtype,
                   [&]<typename X, typename Residual>(X, Residual) { launch_norm_forward<X, Residual>(gpu, p); });
}

static int64_t backward_by_types(const Gpu& gpu, const NormBackwardParams& p, bool launches) {
  int64_t partial_rows = 0;
  with_mixed_types(p.grad_y.dtype, p.h.dtype, [&]<typename Grad, typename H>(Grad, H) {
    partial_rows = launch_norm_backward<Grad, H>(gpu, p, launches);
  });
  return partial_rows;
}

int64_t norm_partial_rows(const Gpu& gpu, const NormBackwardParams& p) { return backward_by_types(gpu, p, false); }

void norm_backward(const Gpu& gpu, const NormBackwardParams& p) {
  const int64_t partial_rows = backward_by_types(gpu, p, true);
  const auto add_up = p.h.dtype == DType::f64 ? launch_column_sum<double> : launch_column_sum<float>;
  if (p.grad_weight) {
    add_up(gpu, {p.partial_weight, p.grad_weight, p.grad_bias ? 2 : 1, partial_rows, p.cols, 1, p.grad_bias});
  } else if (p.grad_bias) {
    add_up(gpu, {p.partial_bias, p.grad_bias, 1, partial_rows, p.cols});
  }
}

}  // namespace fastops
