// h = x + residual;  y = (h - mean) * rsqrt(variance + eps) * weight + bias, with mean = 0 for RMSNorm
//
// A group of threads owns one row and keeps it in registers. The variance is taken about the mean, since E[h^2] -
// mean^2 cancels. Bound by memory: each operand moves once.
#include "common/row.cuh"
#include "norm/norm.h"

namespace fastops {

constexpr RowBudget kForwardBudget{.elements_per_thread = 32, .max_threads = 512, .usual_threads = 128};

template <typename X, typename Residual, typename Row>
__global__ void __launch_bounds__(kForwardBudget.max_threads) norm_forward_kernel(NormParams p) {
  using A = typename Row::Scalar;
  using Summed = std::conditional_t<(sizeof(X) > sizeof(Residual)), X, Residual>;
  const int64_t index = row_of_this_thread(), start = index * p.cols;
  const Row row(p.cols, index < p.rows);

  const auto x = row.fetch(p.x.as<X>() + start);
  const auto residual = row.fetch(p.residual ? p.residual.as<Residual>() + start : nullptr);
  // Rounded as it is stored, so that backward sees the values that were normalised.
  const auto h = row.keep([&](Slot s) { return p.residual ? pack<Summed>(x(s) + residual(s)).unpack() : x(s); });
  if (p.residual) row.each([&](Slot s) { row.store(p.summed.as<Summed>() + start, s, h(s)); });

  const A mean = p.centered ? row.sum(h) / p.cols : 0;
  const A variance = row.sum([&](Slot s) { return (h(s) - mean) * (h(s) - mean); }) / p.cols;
  const A scale = rsqrt(variance + A(p.eps));
  if (threadIdx.x == 0 && index < p.rows) store(p.statistics.as<A>() + 2 * index, Vec<A, 2>{mean, scale}, 2);

  row.each([&](Slot s) {
    auto y = (h(s) - mean) * scale;
    if (p.weight) y *= row.read(p.weight, s);
    if (p.bias) y += row.read(p.bias, s);
    row.write(p.y, start, s, y);
  });
}

void norm_forward(const Gpu& gpu, const NormParams& p) {
  with_mixed_types(p.x.dtype, p.residual.dtype, [&]<typename X, typename Residual>(X, Residual) {
    with_row_layout<Accumulator<X>, kVectorWidth<X, Residual>, kForwardBudget>(
        p.rows, p.cols, {p.x, p.residual, p.weight, p.bias},
        [&]<typename Row>(Row*, LaunchShape shape) { launch(norm_forward_kernel<X, Residual, Row>, gpu, shape, p); });
  });
}

}  // namespace fastops
