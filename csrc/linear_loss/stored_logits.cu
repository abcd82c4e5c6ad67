// Summaries and grad_logits from logits that a plain product has stored.
//
// A block owns one token. One pass keeps a running maximum and sum; another, which finds the row in L2, writes the
// grad_logits. Bound by memory: one read, and one write for grad_logits.
#include "common/reduce.cuh"
#include "common/runtime/launch.cuh"
#include "linear_loss/token.cuh"

namespace fastops::linear_loss {

constexpr int kMaxThreads = 512;

template <typename T, bool kHasStatistics>
struct StoredToken {
  static constexpr int kWidth = kVectorWidth<T>, kLoadsInFlight = 4;
  using A = Accumulator<T>;
  using Values = Vec<A, kWidth>;

  const Block& block;
  const T* logits;
  int64_t target;  // among the block's classes
  SoftCap<A> cap;

  FASTOPS_DEVICE A logit_scale() const { return kHasStatistics ? A(block.options.scale) : 1; }

  // Calls visit(col, count, z) for each of this thread's vectors, of which `count` values exist.
  template <typename Visit>
  FASTOPS_DEVICE void each(Visit&& visit) const {
    const auto capped = [&](const Values& x) { return cap(x * logit_scale()); };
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
    const A z_target = cap(widen(logits[target]) * logit_scale());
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

  FASTOPS_DEVICE Statistics<A> statistics(const Totals<A>& totals) const {
    Moments<A> moments;
    A ahead = 0;  // how many logits beat the target's; a tie goes to the earlier class
    each([&](int col, int count, const Values& z) {
      const Values others = with_target(col, z.first(count, -kInfinity<A>), -kInfinity<A>);
      FASTOPS_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        moments.add(others[i], others[i] - totals.reference, fast_exp(others[i] - totals.reference));
        ahead += col + i < target ? others[i] >= totals.z_target : others[i] > totals.z_target;
      }
    });
    const auto sum = [](A part) { return reduce_thread_row<Sum>(part); };
    return statistics_of(block, totals, {sum(moments.weighted), sum(moments.squares), sum(moments.logits)},
                         sum(ahead) == 0);
  }

  FASTOPS_DEVICE void write_grad_logits(T* grad_logits, const Summary<A>& summary, int64_t token) const {
    const A scale = times_upstream(summary.counts, block.upstream, token);
    const auto entropy = kHasStatistics ? entropy_terms(block, summary, token) : GradientTerms<A>{};
    const auto kept = [&](int col, int count) -> int { return smaller(count, block.kept_classes - col); };
    if (scale == 0 && entropy.slope == 0)
      return each([&](int col, int count, const Values&) { store(grad_logits + col, Values{}, kept(col, count)); });
    const A per_power = scale * summary.per_power, spread = scale * A(block.options.smoothing) / block.vocabulary;
    const A at_target = kHasStatistics ? grad_at_target(block, summary, token) : scale * summary.grad_target;
    each([&](int col, int count, const Values& z) {
      Values grad = (z - summary.reference).map([&](A distance) {
        const A power = fast_exp(distance);
        if (!kHasStatistics) return power * per_power;
        return power == 0 ? 0 : power * (per_power + entropy.constant + entropy.slope * distance);
      });
      if (!kHasStatistics && spread != 0) grad -= weights(col, count) * spread;
      if (cap.limit > 0) grad *= z.map([&](A v) { return cap.derivative(v); });
      store(grad_logits + col, with_target(col, grad, at_target), kept(col, count));
    });
  }
};

template <typename T, bool kHasStatistics>
__global__ void __launch_bounds__(kMaxThreads, kHasStatistics ? 1 : 2)
    stored_logits_kernel(const __grid_constant__ Block block, const T* logits, int64_t stride,
                         SoftCap<Accumulator<T>> cap) {
  using A = Accumulator<T>;
  const int64_t index = blockIdx.x, target = read_index(block.target, index);
  const StoredToken<T, kHasStatistics> token{block, logits + index * stride, target - block.first_class, cap};
  Summary<A>& stored = block.summaries.as<Summary<A>>()[index];

  Verdict<A> verdict = ignored_token<A>();
  Statistics<A> statistics{};
  if (!block.losses) {
    verdict.summary = stored;
  } else if (target != block.options.ignore_index) {
    check_index(target, block.classes);
    const Totals<A> totals = token.totals();
    verdict = judge_token(block, target, totals);
    if constexpr (kHasStatistics) statistics = token.statistics(totals);
  }
  if (block.losses && threadIdx.x == 0) {
    block.losses.as<A>()[index] = verdict.loss;
    stored = verdict.summary;
    if (kHasStatistics) block.statistics.as<Statistics<A>>()[index] = statistics;
    if (block.row_scales) block.row_scales.as<A>()[index] = verdict.summary.counts;
  }
  if (!block.grad_logits) return;
  token.write_grad_logits(block.grad_logits.as<T>() + index * block.stride, verdict.summary, index);
}

void from_stored_logits(const Gpu& gpu, const Block& block, Buffer logits, int64_t stride) {
  if (block.classes > 1 << 30) throw std::length_error("fastops: the loss has over 2^30 classes");
  with_float_type(logits.dtype, [&]<typename T>(T) {
    const int threads = smaller(round_up(block.classes / kVectorWidth<T> / 8 + 1, kWarpSize), kMaxThreads);
    launch(block.statistics ? stored_logits_kernel<T, true> : stored_logits_kernel<T, false>, gpu,
           {.blocks = block.tokens, .threads = threads}, block, logits.as<T>(), stride,
           SoftCap<Accumulator<T>>(block.options.softcap));
  });
}

}  // namespace fastops::linear_loss
