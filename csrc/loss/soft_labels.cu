// Cross-entropy against probabilities t. With z and lse as for class indices, and m[c] = w[c] ((1 - e) t[c] + e / C):
//   loss           = sum_c m[c] (lse - z[c]) + z_loss * lse^2
//   grad[c]        = softmax(z)[c] * (sum(m) + 2 z_loss lse) - m[c]
//   grad_target[c] = (1 - e) w[c] (lse - z[c])
//
// A team of threads owns one row and keeps the logits in shared memory; its second look at t comes from cache.
#include "common/upstream.cuh"
#include "loss/logits.cuh"
#include "loss/loss.h"

namespace fastops {

template <typename T, typename Row>
__global__ void __launch_bounds__(Row::kMaxThreads, 1) soft_cross_entropy_kernel(SoftLabelParams p, RowGrid grid) {
  using A = typename Row::Scalar;
  Row row(grid);
  const int64_t start = row.index * grid.cols;
  row.align_to(p.logits.as<T>() + start);

  const SoftCap<A> capped(p.softcap);
  const auto x = row.fetch(p.logits.as<T>() + start);
  const auto z = [&](Slot s) { return capped(x(s)); };
  const LogSumExp<A> softmax = log_sum_exp(row, z);
  const A largest = softmax.largest, log_total = log(softmax.total), lse = largest + log_total;

  const A kept = 1 - p.smoothing, spread = p.smoothing / grid.cols, z_loss = p.z_loss;
  const auto mass = [&](Slot s) {
    return (row.read(p.target, s, start) * kept + spread) * class_weights<Row>(p.class_weight, s);
  };
  const auto sums = row.sums([&](Slot s) { return (z(s) - largest - log_total) * mass(s); }, mass);
  if (p.losses && row.leads(grid)) p.losses.as<A>()[row.index] = (z_loss > 0 ? z_loss * lse * lse : 0) - sums[0];
  if (row.index >= grid.rows || !(p.grad || p.grad_target)) return;

  const A scale = upstream_at<A>(p.scale, row.index);
  const A per_power = (sums[1] + (z_loss > 0 ? 2 * z_loss * lse : 0)) / softmax.total;
  row.each([&](Slot s) {
    const auto z_here = z(s);
    if (p.grad) {
      const auto grad_z = (fast_exp(z_here - largest) * per_power - mass(s)) * scale;
      row.store(p.grad.as<T>() + start, s, capped.backward(grad_z, z_here));
    }
    if (p.grad_target) {
      const auto weights = class_weights<Row>(p.class_weight, s);
      row.write(p.grad_target, start, s, (z_here - largest - log_total) * weights * (-kept * scale));
    }
  });
}

void soft_cross_entropy(const Gpu& gpu, const SoftLabelParams& p) {
  with_float_type(p.logits.dtype, [&]<typename T>(T) {
    with_row_layout<Accumulator<T>, kVectorWidth<T>, kLogitsBudget>(
        gpu, {p.rows, p.classes, {p.logits}}, [&]<typename Row>(Row*, LaunchShape shape, RowGrid grid) {
          launch(soft_cross_entropy_kernel<T, Row>, gpu, shape, p, grid);
        });
  });
}

}  // namespace fastops
