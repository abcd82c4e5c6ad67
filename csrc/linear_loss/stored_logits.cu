// Summaries and grad_logits from logits that a plain product has stored.
//
// A block owns one token. One pass keeps a running maximum and sum; another, which finds the row in L2, writes the
// grad_logits. Bound by memory: one read, and one write for grad_logits.
#include "common/reduce.cuh"
#include "common/runtime/launch.cuh"
#include "linear_loss/token.cuh"

namespace fastops::linear_loss {

constexpr int kMaxThreads = 512;

template <typename T>
struct StoredToken {
  static constexpr int kWidth = kVectorWidth<T>, kLoadsInFlight = 4;
  using A = Accumulator<T>;
  using Values = Vec<A, kWidth>;

  const Block& block;
  const T* logits;
  int64_t target;  // among the block's classes
  SoftCap<A> cap;

  // Calls visit(col, count, z) for each of this thread's vectors, of which `count` values exist.
  template <typename Visit>
  FASTOPS_DEVICE void each(Visit&& visit) const {
    const auto capped = [&](const Values& x) { return cap.limit > 0 ? x.map(cap) : x; };
    const int step = blockDim.x * kWidth, classes = block.classes;
    const int whole = is_aligned_for<kWidth>(logits) ? classes / kWidth * kWidth : 0;
    for (int col = threadIdx.x * kWidth; col < whole; col += kLoadsInFlight * step) {
      Packed<T, kWidth> loaded[kLoadsInFlight];
      FASTOPS_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i)
        loaded[i] = col + i * step < whole ? load_aligned<kWidth>(logits + col + i * step) : Packed<T, kWidth>{};
      FASTOPS_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (col + i * step < whole) visit(col + i * step, kWidth, capped(loaded[i].unpack()));
      }
    }
    for (int col = whole + threadIdx.x * kWidth; col < classes; col += step) {
      visit(col, classes - col, capped(load<kWidth>(logits + col, classes - col)));
    }
  }

  FASTOPS_DEVICE Values weights(int col, int count) const {
    if (!block.class_weight) return Values::filled(1).first(count, 0);
    return with_pointer<A>(block.class_weight,
                           [&](const auto* w) { return load<kWidth>(w + block.first_class + col, count); });
  }

  FASTOPS_DEVICE Values with_target(int col, const Values& values, A at_target) const {
    if (target < col || target >= col + kWidth) return values;
    return Values::from([&](int i) { return i == target - col ? at_target : values[i]; });
  }

  FASTOPS_DEVICE Totals<A> totals() const {
    // Read before the reductions, whose barriers stand between it and grad_logits that overwrite the logits.
    const A z_target = cap(widen(logits[target]));
    Totals<A> sums{fmax(z_target, std::numeric_limits<A>::lowest()), z_target, 0};
    const auto rebase = [&](A reference) {
      sums.others *= fast_exp(sums.reference - reference);
      sums.reference = reference;
    };
    each([&](int col, int count, const Values& z) {
      const Values others = with_target(col, z.first(count, -kInfinity<A>), -kInfinity<A>);
      rebase(fmax(sums.reference, others.max()));
      sums.others += (others - sums.reference).map([](A v) { return fast_exp(v); }).sum();
    });
    rebase(reduce_thread_row<Max>(sums.reference));
    sums.others = reduce_thread_row<Sum>(sums.others);
    if (block.options.smoothing == 0) return sums;

    each([&](int col, int count, const Values& z) {
      const Values w = weights(col, count);
      sums.weight += w.sum();
      sums.distance -= ((z - sums.reference) * w).sum();
    });
    sums.weight = reduce_thread_row<Sum>(sums.weight);
    sums.distance = reduce_thread_row<Sum>(sums.distance);
    return sums;
  }

  FASTOPS_DEVICE void write_grad_logits(T* grad_logits, const Summary<A>& summary, A scale) const {
    if (scale == 0) return each([&](int col, int count, const Values&) { store(grad_logits + col, Values{}, count); });
    const A per_power = scale * summary.per_power, spread = scale * A(block.options.smoothing) / block.vocabulary;
    each([&](int col, int count, const Values& z) {
      Values grad = (z - summary.reference).map([](A v) { return fast_exp(v); }) * per_power;
      if (spread != 0) grad -= weights(col, count) * spread;
      if (cap.limit > 0) grad *= z.map([&](A v) { return cap.derivative(v); });
      store(grad_logits + col, with_target(col, grad, scale * summary.grad_target), count);
    });
  }
};

template <typename T>
__global__ void __launch_bounds__(kMaxThreads, 2)
    stored_logits_kernel(const __grid_constant__ Block block, const T* logits, SoftCap<Accumulator<T>> cap) {
  using A = Accumulator<T>;
  const int64_t index = blockIdx.x, target = read_index(block.target, index);
  const StoredToken<T> token{block, logits + index * block.stride, target - block.first_class, cap};
  Summary<A>& stored = block.summaries.as<Summary<A>>()[index];

  Verdict<A> verdict = ignored_token<A>();
  if (!block.losses) {
    verdict.summary = stored;
  } else if (target != block.options.ignore_index) {
    check_index(target, block.classes);
    verdict = judge_token(block, target, token.totals());
  }
  if (block.losses && threadIdx.x == 0) {
    block.losses.as<A>()[index] = verdict.loss;
    stored = verdict.summary;
    if (block.row_scales) block.row_scales.as<A>()[index] = verdict.summary.counts;
  }
  if (!block.grad_logits) return;
  const A scale = times_upstream(verdict.summary.counts, block.upstream, index);
  token.write_grad_logits(block.grad_logits.as<T>() + index * block.stride, verdict.summary, scale);
}

void from_stored_logits(const Gpu& gpu, const Block& block, Buffer logits) {
  if (block.classes > 1 << 30) throw std::length_error("fastops: the loss has over 2^30 classes");
  with_float_type(logits.dtype, [&]<typename T>(T) {
    const int threads = smaller(round_up(block.classes / kVectorWidth<T> / 8 + 1, kWarpSize), kMaxThreads);
    launch(stored_logits_kernel<T>, gpu, {.blocks = block.tokens, .threads = threads}, block, logits.as<T>(),
           SoftCap<Accumulator<T>>(block.options.softcap));
  });
}

}  // namespace fastops::linear_loss
