// y = exp(x - max) / sum(exp(x - max)), or its logarithm, and their gradients.
//
// A group of threads owns one row and keeps it in registers. Bound by memory: each operand moves once.
#include "softmax/softmax.h"

#include "common/row.cuh"

namespace fastops {

constexpr RowBudget kBudget{.elements_per_thread = 32, .max_threads = 512, .usual_threads = 128};

template <typename T, typename Row>
__global__ void __launch_bounds__(kBudget.max_threads) softmax_forward_kernel(SoftmaxParams p) {
  using A = typename Row::Scalar;
  const int64_t index = row_of_this_thread(), start = index * p.cols;
  const Row row(p.cols, index < p.rows);

  const auto x = row.fetch(p.x.as<T>() + start);
  const A largest = row.max(x);
  const auto powers = row.keep([&](Slot s) { return (x(s) - largest).map([](A v) { return fast_exp(v); }); });
  const A total = row.sum(powers);
  const A log_total = log(total), scale = 1 / total;
  // Subtracted one after the other: their sum would lose log_total under a large common offset.
  row.each([&](Slot s) { row.write(p.y, start, s, p.log ? x(s) - largest - log_total : powers(s) * scale); });
}

template <typename T, typename Row>
__global__ void __launch_bounds__(kBudget.max_threads, 1) softmax_backward_kernel(SoftmaxBackwardParams p) {
  using A = typename Row::Scalar;
  const int64_t index = row_of_this_thread(), start = index * p.cols;
  const Row row(p.cols, index < p.rows);

  const auto grad_y = row.fetch(p.grad_y.as<T>() + start);
  const auto y = row.fetch(p.y.as<T>() + start);
  if (p.log) {
    const A total = row.sum(grad_y);
    row.each(
        [&](Slot s) { row.write(p.grad_x, start, s, grad_y(s) - y(s).map([](A v) { return fast_exp(v); }) * total); });
  } else {
    const A dot = row.sum([&](Slot s) { return grad_y(s) * y(s); });
    row.each([&](Slot s) { row.write(p.grad_x, start, s, (grad_y(s) - dot) * y(s)); });
  }
}

void softmax_forward(const Gpu& gpu, const SoftmaxParams& p) {
  with_float_type(p.x.dtype, [&]<typename T>(T) {
    with_row_layout<Accumulator<T>, kVectorWidth<T>, kBudget>(
        p.rows, p.cols, {p.x},
        [&]<typename Row>(Row*, LaunchShape shape) { launch(softmax_forward_kernel<T, Row>, gpu, shape, p); });
  });
}

void softmax_backward(const Gpu& gpu, const SoftmaxBackwardParams& p) {
  with_float_type(p.y.dtype, [&]<typename T>(T) {
    with_row_layout<Accumulator<T>, kVectorWidth<T>, kBudget>(
        p.rows, p.cols, {p.grad_y, p.y},
        [&]<typename Row>(Row*, LaunchShape shape) { launch(softmax_backward_kernel<T, Row>, gpu, shape, p); });
  });
}

}  // namespace fastops
