// The mathematics of one token, which both ways to grad_logits share. With class weights w, target t and smoothing e:
//   loss = (1 - e) w[t] (lse - z[t]) + e / C * sum_c w[c] (lse - z[c]) + z_loss * lse^2
//
// The target is kept out of the sum of exponentials. So 1 - softmax(z)[t] is a quotient rather than a difference, and
// the loss and grad_logits of a confident token keep their relative accuracy.
#pragma once

#include "common/index.cuh"
#include "common/soft_cap.cuh"
#include "common/upstream.cuh"
#include "linear_loss/linear_loss.h"

namespace fastops::linear_loss {

// `scale` times a token's upstream gradient. Zero stays zero, whatever an ignored token receives.
template <typename A>
FASTOPS_DEVICE A times_upstream(A scale, const Upstream& upstream, int64_t token) {
  const A gradient = upstream_at<A>(upstream, token);
  return scale == 0 ? 0 : scale * gradient;
}

// What a pass over a token's logits finds.
template <typename A>
struct Totals {
  A reference, z_target;
  A others;                    // the sum of exp(z - reference) off the target
  A weight = 0, distance = 0;  // for smoothing: the sums of w and of w * (reference - z)
};

// What the statistics need beyond that. With d = z - reference, off the target: the sums of exp(d) * d, of
// (kSquareScale * exp(d))^2 and of z.
template <typename A>
struct Moments {
  A weighted = 0, squares = 0, logits = 0;

  // The fused path's exponentials reach 2^64, and their squares would overflow.
  static constexpr A kSquareScale = 0x1p-32;

  // A masked logit is -inf, and counts for nothing.
  FASTOPS_DEVICE void add(A z, A distance, A power) {
    const A scaled = power * kSquareScale;
    squares += scaled * scaled;
    if (z > -kInfinity<A>) weighted += power * distance, logits += z;
  }
};

template <typename A>
struct Verdict {
  A loss;
  Summary<A> summary;
};

// The reference makes every exponential zero.
template <typename A>
FASTOPS_DEVICE Verdict<A> ignored_token() {
  return {0, {kInfinity<A>, 0, 0, 0}};
}

template <typename A>
FASTOPS_DEVICE Verdict<A> judge_token(const Block& block, int64_t target, const Totals<A>& totals) {
  const Options& options = block.options;
  const A weight = block.class_weight ? read<A>(block.class_weight, target) : 1;
  const A on_target = A(1 - options.smoothing) * weight, spread = A(options.smoothing) / block.vocabulary;
  // Distances are taken from the reference first: lse itself loses its fraction under a large common offset.
  const A below = totals.reference - totals.z_target, power = exp(-below), total = totals.others + power;
  const A log_total = log1p(totals.others + expm1(-below)), lse = totals.reference + log_total;

  A loss = on_target * (below + log_total), further_mass = 0;
  if (spread > 0)
    loss += spread * (totals.distance + totals.weight * log_total), further_mass += spread * totals.weight;
  if (options.z_loss > 0) loss += A(options.z_loss) * lse * lse, further_mass += 2 * A(options.z_loss) * lse;
  // The fused path divides by the mass, which a negative lse can cancel. One rounding step keeps it from zero.
  const A mass =
      on_target + further_mass == 0 ? on_target * std::numeric_limits<A>::epsilon() : on_target + further_mass;
  const A grad_target = (further_mass * power - on_target * totals.others) / total - spread * weight;
  return {loss,
          {totals.reference, mass / total, grad_target * SoftCap<A>(options.softcap).derivative(totals.z_target), 1}};
}

template <typename A>
FASTOPS_DEVICE Statistics<A> statistics_of(const Block& block, const Totals<A>& totals, Moments<A> moments,
                                           bool is_top1) {
  const A distance = totals.z_target - totals.reference, power = exp(distance), total = totals.others + power;
  const A log_total = log1p(totals.others + expm1(distance));
  moments.add(totals.z_target, distance, power);
  const A root = total * moments.kSquareScale;
  return {.log_prob = distance - log_total,
          .entropy = log_total - moments.weighted / total,
          .log_sum_squares = log(moments.squares / root / root),
          .mean_logit = moments.logits / block.vocabulary,
          .is_top1 = A(is_top1),
          .log_total = log_total};
}

// With d = z - reference, grad_logits off the target are exp(d) * (constant + slope * d) * cap'. The slope is that of
// the entropy, whose derivative is -p * (log p + entropy).
template <typename A>
struct GradientTerms {
  A constant, slope, at_target;  // the last before cap'
};

template <typename A>
FASTOPS_DEVICE GradientTerms<A> entropy_terms(const Block& block, const Summary<A>& summary, int64_t token) {
  if (block.entropy_upstream.constant == 0 || summary.counts == 0) return {};
  const Statistics<A> of = block.statistics.as<Statistics<A>>()[token];
  const A upstream = -upstream_at<A>(block.entropy_upstream, token), slope = upstream * summary.per_power;
  const A p_target = exp(of.log_prob);
  return {slope * (of.entropy - of.log_total), slope,
          p_target > 0 ? upstream * p_target * (of.log_prob + of.entropy) : 0};
}

// The whole of grad_logits at the target.
template <typename A>
FASTOPS_DEVICE A grad_at_target(const Block& block, const Summary<A>& summary, int64_t token) {
  const A of_loss = times_upstream(summary.grad_target, block.upstream, token);
  const A of_entropy = entropy_terms(block, summary, token).at_target;
  if (of_entropy == 0) return of_loss;
  const Statistics<A> of = block.statistics.as<Statistics<A>>()[token];
  const A z_target = summary.reference + of.log_total + of.log_prob;
  return of_loss + of_entropy * SoftCap<A>(block.options.softcap).derivative(z_target);
}

}  // namespace fastops::linear_loss
