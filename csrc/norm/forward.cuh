// h = x + residual;  y = (h - mean) * rsqrt(variance + eps) * weight + bias, with mean = 0 for RMSNorm
//
// A team of threads owns one row and keeps it on the chip. The variance is taken about the mean, since E[h^2] - mean^2
// cancels. Bound by memory: each operand moves once.
#pragma once

#include "common/row.cuh"
#include "norm/units.h"
#include "norm/variant.cuh"

namespace fastops {

constexpr RowBudget kForwardBudget{.elements_per_thread = 32, .max_threads = 512, .usual_threads = 128};

// The whole kernel. It ends with finish(row, start of the row, result), where result(slot) gives y.
template <typename X, typename Residual, typename Row, Variant kVariant, typename Finish>
FASTOPS_DEVICE void normalize_rows(NormParams& p, const RowGrid& grid, Finish&& finish) {
  using A = typename Row::Scalar;
  using Summed = std::conditional_t<(sizeof(X) > sizeof(Residual)), X, Residual>;
  assume_variant<kVariant, X>(p);
  Row row(grid);
  // The product before a residual norm has left its last rows in L2, and the one after it begins with the first.
  if (p.residual && row.index < p.rows) row.index = p.rows - 1 - row.index;
  const int64_t start = row.index * p.cols;
  ptx::await_previous_kernel();
  row.align_to(p.x.as<X>() + start);

  const auto x = row.fetch(p.x.as<X>() + start);
  row.prefetch_ahead(p.x.as<X>() + start, grid);
  const auto residual = row.fetch(p.residual.as<Residual>() + start, bool(p.residual));
  // Rounded as it is stored, so that backward sees the values that were normalised.
  const auto h = row.keep([&](Slot s) { return p.residual ? pack<Summed>(x(s) + residual(s)).unpack() : x(s); });
  if (p.residual) row.each([&](Slot s) { row.store(p.summed.as<Summed>() + start, s, h(s)); });

  const A mean = p.centered ? row.sum(h) / p.cols : 0;
  const auto deviation = row.keep([&](Slot s) { return h(s) - mean; });
  const auto squares = [&](Slot s) { return deviation(s).map([](A v) { return v * v; }); };
  // The deviations' own mean is the rounding error of `mean`, which a nearly constant row would magnify. Only values
  // as wide as the sum show it.
  constexpr bool kCorrects = !is_half<Summed>;
  const auto totals = kCorrects ? row.sums(deviation, squares) : Vec<A, 2>{0, row.sum(squares)};
  const A drift = kCorrects && p.centered ? totals[0] / p.cols : 0;
  const A variance = totals[1] / p.cols - drift * drift;
  const A rstd = rsqrt((kCorrects && variance < 0 ? 0 : variance) + A(p.eps));
  if (row.leads(grid)) store(p.mean_rstd.as<A>() + 2 * row.index, Vec<A, 2>{mean + drift, rstd}, 2);

  finish(row, start,
         [&](Slot s) { return with_parameters<kVariant, Row, Summed>(p, s, (deviation(s) - drift) * rstd); });
}

template <typename X, typename Residual, typename Row, Variant kVariant>
__global__ void __launch_bounds__(Row::kMaxThreads, is_plain(kVariant) ? 2 : 1)
    norm_forward_kernel(NormParams p, RowGrid grid) {
  normalize_rows<X, Residual, Row, kVariant>(p, grid, [&](Row& row, int64_t start, auto&& result) FASTOPS_INLINE {
    row.each([&](Slot s) { row.write(p.y, start, s, result(s)); });
  });
}

// Calls visit(Row*, variant, shape, grid) with what suits the problem.
template <typename X, typename Residual, typename Visit>
void with_forward_layout(const Gpu& gpu, const NormParams& p, Visit&& visit) {
  with_row_layout<Accumulator<X>, kVectorWidth<X, Residual>, kForwardBudget, is_half<X>>(
      gpu, {p.rows, p.cols, {p.x, p.residual}, {p.weight, p.bias}},
      [&]<typename Row>(Row* row, LaunchShape shape, RowGrid grid) {
        if (!p.residual) grid.pace_reads_of(p.x.dtype);
        shape.starts_early = true;
        with_variant<X, Residual, Row>(variant_for(p), [&](auto variant) { visit(row, variant, shape, grid); });
      });
}

template <typename X, typename Residual>
void launch_norm_forward(const Gpu& gpu, const NormParams& p) {
  with_forward_layout<X, Residual>(gpu, p, [&]<typename Row>(Row*, auto variant, LaunchShape shape, RowGrid grid) {
    launch(norm_forward_kernel<X, Residual, Row, decltype(variant)::value>, gpu, shape, p, grid);
  });
}

}  // namespace fastops
