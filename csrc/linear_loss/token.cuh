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

}  // namespace fastops::linear_loss
