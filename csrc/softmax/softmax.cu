// y = exp(x - max) / sum(exp(x - max)), or its logarithm, and their gradients.
//
// A team of threads owns one row and keeps it on the chip. Bound by memory: each operand moves once.
#include "softmax/softmax.h"

#include "common/row.cuh"

namespace fastops {

constexpr RowBudget kForwardBudget{.elements_per_thread = 32, .max_threads = 512, .usual_threads = 128};
constexpr RowBudget kBackwardBudget{.elements_per_thread = 32, .max_threads = 256, .usual_threads = 128};

template <typename T, typename Row>
__global__ void __launch_bounds__(Row::kMaxThreads, is_half<T> ? 2 : 1)
    softmax_forward_kernel(SoftmaxParams p, RowGrid grid) {
  using A = typename Row::Scalar;
  Row row(grid);
  const int64_t start = row.index * p.cols;
  row.align_to(p.x.as<T>() + start);

  const auto x = row.fetch(p.x.as<T>() + start);
  row.prefetch_ahead(p.x.as<T>() + start, grid);
  const A largest = row.max(x);
  // The logarithm needs x again and softmax the powers, so either keeps a single copy of the row.
  if (p.log) {
    const A log_total = log(row.sum([&](Slot s) { return fast_exp(x(s) - largest); }));
    // Subtracted one after the other: their sum would lose log_total under a large common offset.
    row.each([&](Slot s) { row.write(p.y, start, s, x(s) - largest - log_total); });
  } else {
    const auto powers = row.keep([&](Slot s) { return fast_exp(x(s) - largest); });
    const A scale = 1 / row.sum(powers);
    row.each([&](Slot s) { row.write(p.y, start, s, powers(s) * scale); });
  }
}

template <typename T, typename Row>
__global__ void __launch_bounds__(Row::kMaxThreads, 1) softmax_backward_kernel(SoftmaxBackwardParams p, RowGrid grid) {
  using A = typename Row::Scalar;
  Row row(grid);
  const int64_t start = row.index * p.cols;
  row.align_to(p.y.as<T>() + start);

  const auto grad_y = row.fetch(p.grad_y.as<T>() + start);
  const auto y = row.fetch(p.y.as<T>() + start);
  if (p.log) {
    const A total = row.sum(grad_y);
    row.each([&](Slot s) { row.write(p.grad_x, start, s, grad_y(s) - fast_exp(y(s)) * total); });
  } else {
    const A dot = row.sum([&](Slot s) { return grad_y(s) * y(s); });
    row.each([&](Slot s) { row.write(p.grad_x, start, s, (grad_y(s) - dot) * y(s)); });
  }
}

void softmax_forward(const Gpu& gpu, const SoftmaxParams& p) {
  with_float_type(p.x.dtype, [&]<typename T>(T) {
    with_row_layout<Accumulator<T>, kVectorWidth<T>, kForwardBudget>(
        gpu, {p.rows, p.cols, {p.x}}, [&]<typename Row>(Row*, LaunchShape shape, RowGrid grid) {
          grid.pace_reads_of(p.x.dtype);
          launch(softmax_forward_kernel<T, Row>, gpu, shape, p, grid);
        });
  });
}

void softmax_backward(const Gpu& gpu, const SoftmaxBackwardParams& p) {
  with_float_type(p.y.dtype, [&]<typename T>(T) {
    with_row_layout<Accumulator<T>, kVectorWidth<T>, kBackwardBudget>(
        gpu, {p.rows, p.cols, {p.grad_y, p.y}}, [&]<typename Row>(Row*, LaunchShape shape, RowGrid grid) {
          launch(softmax_backward_kernel<T, Row>, gpu, shape, p, grid);
        });
  });
}

}  // namespace fastops
