// With n = (h - mean) * scale and g = grad_y * weight:
//   grad_h = (g - mean(g) - n * mean(g * n)) * scale + grad_summed,  with mean(g) = 0 for RMSNorm
//   grad_weight = column sums of grad_y * n,  grad_bias = column sums of grad_y
//
// Blocks are persistent. A thread keeps the same columns from row to row, so it sums them in registers; each block
// leaves one partial row, and a second kernel adds those in a fixed order. Bound by memory.
#include "common/column_sum.cuh"
#include "common/row.cuh"
#include "norm/norm.h"

namespace fastops {

constexpr RowBudget kBackwardBudget{.elements_per_thread = 16, .max_threads = 512, .usual_threads = 256};

template <typename Grad, typename H, typename Row>
__global__ void __launch_bounds__(kBackwardBudget.max_threads) norm_backward_kernel(NormBackwardParams p) {
  using A = typename Row::Scalar;
  using ColumnTotals = typename Row::template ColumnTotals<kBackwardBudget.max_threads>;
  const Row columns(p.cols);
  const auto partial_row = [&](Buffer partial) { return partial ? partial.as<A>() + blockIdx.x * p.cols : nullptr; };
  ColumnTotals grad_weight(columns, partial_row(p.partial_weight));
  ColumnTotals grad_bias(columns, partial_row(p.partial_bias));

  const int64_t step = int64_t{gridDim.x} * blockDim.y;
  for (int64_t index = row_of_this_thread(); index - threadIdx.y < p.rows; index += step) {
    const int64_t start = index * p.cols;
    const Row row(p.cols, index < p.rows);
    const auto grad_y = row.fetch(p.grad_y.as<Grad>() + start);
    const auto h = row.fetch(p.h.as<H>() + start);
    const auto statistics = load<2>(p.statistics.as<A>() + 2 * index, index < p.rows ? 2 : 0);
    const A mean = statistics[0], scale = statistics[1];

    // Registers leave room for few rows in flight, so what is needed later waits in L2.
    row.each([&](Slot s) {
      if (p.grad_summed) ptx::prefetch_to_l2(p.grad_summed.as<H>() + start + s.col);
      if (index + step >= p.rows) return;
      ptx::prefetch_to_l2(p.grad_y.as<Grad>() + start + step * p.cols + s.col);
      ptx::prefetch_to_l2(p.h.as<H>() + start + step * p.cols + s.col);
    });

    const auto normed = row.keep([&](Slot s) { return (h(s) - mean) * scale; });
    row.each([&](Slot s) {
      grad_weight.add(s, grad_y(s) * normed(s));
      grad_bias.add(s, grad_y(s));
    });
    if (!p.grad_h) continue;

    const auto g = row.keep([&](Slot s) { return p.weight ? grad_y(s) * row.read(p.weight, s) : grad_y(s); });
    const A along_ones = p.centered ? row.sum(g) / p.cols : 0;
    const A along_normed = row.sum([&](Slot s) { return g(s) * normed(s); }) / p.cols;
    const auto grad_summed = row.fetch(p.grad_summed ? p.grad_summed.as<H>() + start : nullptr);
    row.each([&](Slot s) {
      const auto grad_h = (g(s) - along_ones - normed(s) * along_normed) * scale + grad_summed(s);
      row.store(p.grad_h.as<H>() + start, s, grad_h);
      if (p.grad_h_copy) row.write(p.grad_h_copy, start, s, grad_h);
    });
  }
  grad_weight.finish(columns);
  grad_bias.finish(columns);
}

// Calls visit(kernel, shape).
template <typename Visit>
static void with_kernel(const Gpu& gpu, const NormBackwardParams& p, Visit&& visit) {
  with_mixed_types(p.grad_y.dtype, p.h.dtype, [&]<typename Grad, typename H>(Grad, H) {
    with_row_layout<Accumulator<H>, kVectorWidth<Grad, H>, kBackwardBudget>(
        p.rows, p.cols, {p.grad_y, p.h, p.grad_summed, p.weight}, [&]<typename Row>(Row*, LaunchShape shape) {
          const int resident = kBackwardBudget.max_threads / (shape.threads * shape.thread_rows);
          shape.blocks = smaller(shape.blocks, resident * gpu.multiprocessors);
          visit(norm_backward_kernel<Grad, H, Row>, shape);
        });
  });
}

int64_t norm_backward_blocks(const Gpu& gpu, const NormBackwardParams& p) {
  int64_t blocks = 0;
  with_kernel(gpu, p, [&](auto, LaunchShape shape) { blocks = shape.blocks; });
  return blocks;
}

void norm_backward(const Gpu& gpu, const NormBackwardParams& p) {
  with_kernel(gpu, p, [&](auto kernel, LaunchShape shape) {
    launch(kernel, gpu, shape, p);
    const auto add_up = p.h.dtype == DType::f64 ? launch_column_sum<double> : launch_column_sum<float>;
    if (p.grad_weight) add_up(gpu, {p.partial_weight, p.grad_weight, 1, shape.blocks, p.cols});
    if (p.grad_bias) add_up(gpu, {p.partial_bias, p.grad_bias, 1, shape.blocks, p.cols});
  });
}

}  // namespace fastops
