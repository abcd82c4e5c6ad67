// With n = (h - mean) * rstd and g = grad_y * weight:
//   grad_h = (g - mean(g) - n * mean(g * n)) * rstd + grad_summed,  with mean(g) = 0 for RMSNorm
//   grad_weight = column sums of grad_y * n,  grad_bias = column sums of grad_y
//
// Blocks are persistent. A thread keeps the same columns from row to row, so it sums them in registers; each block
// leaves one partial row, and a second kernel adds those in a fixed order. Bound by memory.
#pragma once

#include "common/row.cuh"
#include "norm/units.h"
#include "norm/variant.cuh"

namespace fastops {

constexpr RowBudget kBackwardBudget{
    .elements_per_thread = 16, .max_threads = 512, .usual_threads = 256, .persistent = true};

template <typename Grad, typename H, typename Row, Variant kVariant>
__global__ void __launch_bounds__(Row::kMaxThreads, 1) norm_backward_kernel(NormBackwardParams p, RowGrid grid) {
  using A = typename Row::Scalar;
  assume_variant<kVariant, Grad>(p);
  Row row(grid);
  row.begin(p.cols);
  ptx::await_previous_kernel();
  typename Row::ColumnTotals grad_weight(row, p.partial_weight.as<A>()), grad_bias(row, p.partial_bias.as<A>());

  const A per_col = A(1) / p.cols;
  const int64_t step = int64_t{row.team.clusters()} * blockDim.y;
  // Last to first, like forward.
  for (int64_t index = row.index + (p.rows - 1 - (row.index - threadIdx.y)) / step * step; index >= 0 && p.rows > 0;
       index -= step) {
    row.move_to(grid, index);
    const int64_t start = index * p.cols;
    const auto grad_y = row.fetch(p.grad_y.as<Grad>() + start);
    const auto h = row.fetch(p.h.as<H>() + start);
    const A* mean_rstd = p.mean_rstd.as<A>() + 2 * smaller(index, p.rows - 1);
    const A mean = p.centered ? mean_rstd[0] : 0, rstd = mean_rstd[1];

    // Registers leave room for few rows in flight, so the next one waits in L2.
    if (row.prefetches() && index >= step) {
      const int64_t next = start - step * p.cols;
      ptx::prefetch_to_l2(p.mean_rstd.as<A>() + 2 * (index - step));
      row.prefetch(p.grad_y.as<Grad>() + next);
      row.prefetch(p.h.as<H>() + next);
      if (p.grad_summed) row.prefetch(p.grad_summed.as<H>() + next);
    }

    const auto normed = row.keep([&](Slot s) { return (h(s) - mean) * rstd; });
    row.each([&](Slot s) {
      grad_weight.add(s, grad_y(s) * normed(s));
      grad_bias.add(s, grad_y(s));
    });
    if (p.y) row.each([&](Slot s) { row.write(p.y, start, s, with_parameters<kVariant, Row, H>(p, s, normed(s))); });
    if (!p.grad_h) continue;

    const auto g = row.keep([&](Slot s) { return times_weight<kVariant, Row>(p, s, grad_y(s)); });
    const auto grad_summed = row.fetch(p.grad_summed.as<H>() + start, bool(p.grad_summed));
    const auto means = row.sums(g, [&](Slot s) { return g(s) * normed(s); }) * per_col;
    const A along_ones = p.centered ? means[0] : 0, along_normed = means[1];
    row.each([&](Slot s) {
      auto grad_h = (g(s) - along_ones - normed(s) * along_normed) * rstd;
      if (p.grad_summed) grad_h += grad_summed(s);
      row.store(p.grad_h.as<H>() + start, s, grad_h);
      if (p.grad_h_copy) row.write(p.grad_h_copy, start, s, grad_h);
    });
  }
  row.begin(p.cols);
  grad_weight.finish(row, p.partial_weight.as<A>());
  grad_bias.finish(row, p.partial_bias.as<A>());
}

template <typename Grad, typename H>
int64_t launch_norm_backward(const Gpu& gpu, const NormBackwardParams& p, bool launches) {
  int64_t partial_rows = 0;
  with_row_layout<Accumulator<H>, kVectorWidth<Grad, H>, kBackwardBudget, is_half<Grad>>(
      gpu, {p.rows, p.cols, {p.grad_y, p.h, p.grad_summed}, {p.weight, p.bias}},
      [&]<typename Row>(Row*, LaunchShape shape, RowGrid grid) {
        const int resident = Row::kMaxThreads / (shape.threads * shape.thread_rows);
        shape.blocks = smaller(shape.blocks, resident * gpu.multiprocessors / shape.cluster * shape.cluster);
        shape.starts_early = true;
        partial_rows = Row::ColumnTotals::rows(shape);
        if (!launches) return;
        with_variant<Grad, H, Row>(variant_for(p), [&](auto variant) {
          launch(norm_backward_kernel<Grad, H, Row, decltype(variant)::value>, gpu, shape, p, grid);
        });
      });
  return partial_rows;
}

}  // namespace fastops
