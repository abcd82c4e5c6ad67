// Summaries and slopes from logits that a plain product has stored.
//
// A block owns one token. One pass keeps a running maximum and sum; another, which finds the row in L2, writes the
// slopes. Bound by memory: one read, and one write for the slopes.
#include "common/row.cuh"
#include "linear_loss/token.cuh"

namespace fastops::linear_loss {

constexpr int kMaxThreads = 512;

template <typename T>
struct StoredToken {
  using A = Accumulator<T>;
  using Layout = Row<A, StreamedRow<A, kVectorWidth<T>>>;
  using Values = typename Layout::Values;

  const Block& block;
  Layout row;
  const T* logits;
  int64_t target;  // among the block's classes
  Cap<A> cap;

  FASTOPS_DEVICE Values capped(const Values& x) const { return cap.limit > 0 ? x.map(cap) : x; }

  FASTOPS_DEVICE Values weights(Slot s) const {
    s.col += block.first_class;
    return block.class_weight ? row.read(block.class_weight, s) : Values::filled(1);
  }

  FASTOPS_DEVICE Values with_target(Slot s, const Values& values, A at_target) const {
    if (target < s.col || target >= s.col + s.count) return values;
    return Values::from([&](int i) { return i == target - s.col ? at_target : values[i]; });
  }

  FASTOPS_DEVICE Totals<A> totals() const {
    // Read before the reductions, whose barriers stand between it and slopes that overwrite the logits.
    const A z_target = cap(widen(logits[target]));
    Totals<A> sums{fmax(z_target, std::numeric_limits<A>::lowest()), z_target, 0};
    const auto rebase = [&](A reference) {
      sums.others *= fast_exp(sums.reference - reference);
      sums.reference = reference;
    };
    row.each(logits, [&](Slot s, const Values& x) {
      const Values z = with_target(s, capped(x).first(s.count, -kInfinity<A>), -kInfinity<A>);
      rebase(fmax(sums.reference, z.max()));
      sums.others += (z - sums.reference).map([](A v) { return fast_exp(v); }).sum();
    });
    rebase(reduce_thread_row<Max>(sums.reference));
    sums.others = reduce_thread_row<Sum>(sums.others);
    if (block.options.smoothing > 0) {
      sums.weight = row.sum([&](Slot s) { return weights(s); });
      sums.distance = -row.sum([&](Slot s) { return (capped(row.load(logits, s)) - sums.reference) * weights(s); });
    }
    return sums;
  }

  FASTOPS_DEVICE void write_slopes(T* slopes, const Summary<A>& summary, A scale) const {
    if (scale == 0) return row.each([&](Slot s) { row.store(slopes, s, Values::filled(0)); });
    const A per_power = scale * summary.per_power, spread = scale * A(block.options.smoothing) / block.vocabulary;
    row.each(logits, [&](Slot s, const Values& x) {
      const Values z = capped(x);
      Values slope = (z - summary.reference).map([](A v) { return fast_exp(v); }) * per_power;
      if (spread != 0) slope -= weights(s) * spread;
      if (cap.limit > 0) slope *= z.map([&](A v) { return cap.slope(v); });
      row.store(slopes, s, with_target(s, slope, scale * summary.target_slope));
    });
  }
};

template <typename T>
__global__ void __launch_bounds__(kMaxThreads, 1)
    stored_logits_kernel(const __grid_constant__ Block block, const T* logits, Cap<Accumulator<T>> cap) {
  using A = Accumulator<T>;
  const int64_t index = blockIdx.x, target = read_index(block.target, index);
  const StoredToken<T> token{block, {block.classes}, logits + index * block.stride, target - block.first_class, cap};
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
  if (!block.slopes) return;
  const A scale = times_upstream(verdict.summary.counts, block.upstream, index);
  token.write_slopes(block.slopes.as<T>() + index * block.stride, verdict.summary, scale);
}

void from_stored_logits(const Gpu& gpu, const Block& block, Buffer logits) {
  with_float_type(logits.dtype, [&]<typename T>(T) {
    const int threads = smaller(round_up(block.classes / kVectorWidth<T> / 8 + 1, kWarpSize), kMaxThreads);
    launch(stored_logits_kernel<T>, gpu, {.blocks = block.tokens, .threads = threads}, block, logits.as<T>(),
           Cap<Accumulator<T>>(block.options.softcap));
  });
}

}  // namespace fastops::linear_loss
