// With z = softcap * tanh(logits / softcap), lse = logsumexp(z), class weights w, target t and smoothing e:
//   loss    = (1 - e) w[t] (lse - z[t]) + e / C * sum_c w[c] (lse - z[c]) + z_loss * lse^2
//   grad[c] = softmax(z)[c] * ((1 - e) w[t] + e / C * sum(w) + 2 z_loss lse) - (1 - e) w[t] [c = t] - e / C w[c]
//
// A block owns one row. A first pass keeps a running maximum and sum; a second, which finds the row in L2, writes the
// gradient. Bound by memory: one read, and one write for the gradient.
#include "common/index.cuh"
#include "common/row.cuh"
#include "loss/loss.h"

namespace fastops {

constexpr int kMaxThreads = 1024;

// Streams logsumexp as largest + log(total).
template <typename A>
struct RunningSoftmax {
  A largest = -kInfinity<A>, total = 0;

  template <int N>
  FASTOPS_DEVICE void add(const Vec<A, N>& z) {
    rebase(fmax(largest, z.max()));
    total += (z - finite_or_zero(largest)).map([](A v) { return fast_exp(v); }).sum();
  }

  FASTOPS_DEVICE void merge_across_row() {
    rebase(reduce_thread_row<Max>(largest));
    total = reduce_thread_row<Sum>(total);
  }

  FASTOPS_DEVICE void rebase(A new_largest) {
    total *= fast_exp(largest - finite_or_zero(new_largest));
    largest = new_largest;
  }
};

// kPlain leaves out smoothing and the cap, whose registers would halve the rows in flight.
template <typename T, bool kPlain>
__global__ void __launch_bounds__(kMaxThreads, 1) cross_entropy_kernel(CrossEntropyParams p) {
  using A = Accumulator<T>;
  using Layout = Row<A, StreamedRow<A, kVectorWidth<T>>>;
  using Values = typename Layout::Values;
  const Labels& labels = p.labels;
  const int64_t index = blockIdx.x, target = read_index(labels.target, index);
  const Layout row(labels.classes);
  const T* logits = p.logits.as<T>() + index * p.logits_stride;
  T* grad = p.grad.as<T>() + index * p.grad_stride;

  if (target == labels.ignore_index) {
    if (p.losses && threadIdx.x == 0) p.losses.as<A>()[index] = 0;
    if (p.grad) row.each([&](Slot s) { row.store(grad, s, Values::filled(0)); });
    return;
  }
  check_index(target, labels.classes);

  const A softcap = kPlain ? 0 : p.softcap, spread = kPlain ? 0 : p.smoothing / labels.classes;
  const A per_cap = kPlain ? 0 : 1 / p.softcap;
  const auto capped = [&](A logit) { return softcap > 0 ? softcap * tanh(logit * per_cap) : logit; };
  const auto weights = [&](Slot s) {
    return labels.class_weight ? row.read(labels.class_weight, s) : Values::filled(1).first(s.count, 0);
  };
  // Read before the reductions, whose barriers stand between it and a gradient that overwrites the logits.
  const A z_target = capped(widen(logits[target]));

  RunningSoftmax<A> softmax;
  row.each(logits, [&](Slot s, const Values& x) { softmax.add(x.map(capped).first(s.count, -kInfinity<A>)); });
  softmax.merge_across_row();
  // Distances are taken from `largest` first: lse itself loses its fraction under a large common offset.
  const A largest = softmax.largest, log_total = log(softmax.total), lse = largest + log_total;

  const A on_target = A(1 - p.smoothing) * (labels.class_weight ? read<A>(labels.class_weight, target) : 1);
  A loss = on_target * (largest - z_target + log_total), mass = on_target;
  if (spread > 0) {
    loss += spread *
            row.sum([&](Slot s) { return (row.load(logits, s).map(capped) - largest - log_total) * weights(s) * -1; });
    mass += spread * row.sum(weights);
  }
  if (p.z_loss > 0) loss += A(p.z_loss) * lse * lse, mass += 2 * A(p.z_loss) * lse;
  if (p.losses && threadIdx.x == 0) p.losses.as<A>()[index] = loss;
  if (!p.grad) return;

  A scale = p.constant_scale;
  if (p.row_scale) scale *= read<A>(p.row_scale, index * p.row_scale_stride);
  if (p.shared_scale) scale *= read<A>(p.shared_scale, 0);
  const A per_power = scale * mass / softmax.total;
  row.each(logits, [&](Slot s, const Values& x) {
    const Values z = x.map(capped);
    Values g = (z - largest).map([](A v) { return fast_exp(v); }) * per_power;
    if (target >= s.col && target < s.col + s.count) {
      g -= Values::from([&](int i) { return i == target - s.col ? scale * on_target : 0; });
    }
    if (spread > 0) g -= weights(s) * (scale * spread);
    if (softcap > 0) g *= z.map([&](A v) { return 1 - (v * per_cap) * (v * per_cap); });
    row.store(grad, s, g);
  });
}

void cross_entropy(const Gpu& gpu, const CrossEntropyParams& p) {
  with_float_type(p.logits.dtype, [&]<typename T>(T) {
    const int64_t vectors = ceil_div(p.labels.classes, kVectorWidth<T>);
    const int threads = smaller(round_up(vectors / 8 + 1, kWarpSize), vectors > 8192 ? kMaxThreads : kMaxThreads / 2);
    const bool plain = p.smoothing == 0 && p.softcap == 0;
    launch(plain ? cross_entropy_kernel<T, true> : cross_entropy_kernel<T, false>, gpu,
           {.blocks = p.labels.rows, .threads = threads}, p);
  });
}

}  // namespace fastops
