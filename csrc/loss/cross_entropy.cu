// With z = softcap * tanh(logits / softcap), lse = logsumexp(z), class weights w, target t and smoothing e:
//   loss    = (1 - e) w[t] (lse - z[t]) + e / C * sum_c w[c] (lse - z[c]) + z_loss * lse^2
//   grad[c] = softmax(z)[c] * ((1 - e) w[t] + e / C * sum(w) + 2 z_loss lse) - (1 - e) w[t] [c = t] - e / C w[c]
//
// A team of threads owns one row and keeps it in shared memory. Bound by memory: one read, and one write for the
// gradient.
#include "common/index.cuh"
#include "common/upstream.cuh"
#include "loss/logits.cuh"
#include "loss/loss.h"

namespace fastops {

// kPlain leaves out smoothing and the cap, whose registers would halve the rows in flight.
template <typename T, typename Row, bool kPlain>
__global__ void __launch_bounds__(Row::kMaxThreads, kPlain ? 2 : 1)
    cross_entropy_kernel(CrossEntropyParams p, RowGrid grid) {
  using A = typename Row::Scalar;
  using Values = typename Row::Values;
  const Labels& labels = p.labels;
  Row row(grid);
  const T* logits = p.logits.as<T>() + row.index * p.logits_stride;
  T* grad = p.grad.as<T>() + row.index * p.labels.classes;
  row.align_to(logits);

  const int64_t target = row.index < grid.rows ? read_index(labels.target, row.index) : labels.ignore_index;
  const bool ignored = target == labels.ignore_index;
  if (ignored) {
    if (p.grad) row.each([&](Slot s) { row.store(grad, s, Values::filled(0)); });
    row.begin(0);  // Other teams of the block may still need these threads at their barriers.
  } else {
    check_index(target, labels.classes);
  }

  const SoftCap<A> capped(kPlain ? 0 : p.softcap);
  const auto x = row.fetch(logits);
  const auto z = [&](Slot s) { return capped(x(s)); };
  const A z_target = ignored ? 0 : capped(Vec<A, 1>{widen(logits[target])})[0];
  const LogSumExp<A> softmax = log_sum_exp(row, z, z_target);
  const A largest = softmax.largest, log_total = log(softmax.total), lse = largest + log_total;

  const A weight = labels.class_weight && !ignored ? read<A>(labels.class_weight, target) : 1;
  const A on_target = A(1 - p.smoothing) * weight, spread = kPlain ? 0 : p.smoothing / labels.classes;
  const auto weights = [&](Slot s) { return class_weights<Row>(labels.class_weight, s); };
  A loss = on_target * (largest - z_target + log_total), mass = on_target;
  if (spread > 0) {
    const auto sums = row.sums([&](Slot s) { return (z(s) - largest - log_total) * weights(s); }, weights);
    loss -= spread * sums[0], mass += spread * sums[1];
  }
  if (p.z_loss > 0) loss += A(p.z_loss) * lse * lse, mass += 2 * A(p.z_loss) * lse;
  if (p.losses && row.leads(grid)) p.losses.as<A>()[row.index] = ignored ? 0 : loss;
  if (!p.grad || ignored) return;

  const A scale = upstream_at<A>(p.scale, row.index), per_power = scale * mass / softmax.total;
  row.each([&](Slot s) {
    const Values z_here = z(s);
    Values g = fast_exp(z_here - largest) * per_power;
    if (const uint64_t place = target - s.col; place < s.count) {
      g -= Values::from([&](int i) { return i == int(place) ? scale * on_target : 0; });
    }
    if (spread > 0) g -= weights(s) * (scale * spread);
    row.store(grad, s, capped.backward(g, z_here));
  });
}

void cross_entropy(const Gpu& gpu, const CrossEntropyParams& p) {
  with_float_type(p.logits.dtype, [&]<typename T>(T) {
    with_row_layout<Accumulator<T>, kVectorWidth<T>, kLogitsBudget>(
        gpu, {p.labels.rows, p.labels.classes, {p.logits}}, [&]<typename Row>(Row*, LaunchShape shape, RowGrid grid) {
          const bool plain = p.smoothing == 0 && p.softcap == 0;
          launch(plain ? cross_entropy_kernel<T, Row, true> : cross_entropy_kernel<T, Row, false>, gpu, shape, p, grid);
        });
  });
}

}  // namespace fastops
