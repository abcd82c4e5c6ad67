// z = limit * tanh(logit / limit). A limit of zero means z = logit.
#pragma once

#include "common/vec.cuh"

namespace fastops {

template <typename A>
struct SoftCap {
  A limit, per_limit;

  constexpr explicit SoftCap(double softcap) : limit(softcap), per_limit(limit > 0 ? 1 / limit : 0) {}

  FASTOPS_DEVICE A operator()(A logit) const { return limit > 0 ? limit * tanh(logit * per_limit) : logit; }

  // From the capped value, which may have been masked to -inf.
  FASTOPS_DEVICE A derivative(A z) const { return limit > 0 ? fmax(1 - (z * per_limit) * (z * per_limit), A(0)) : 1; }

  template <int N>
  FASTOPS_DEVICE Vec<A, N> operator()(const Vec<A, N>& logits) const {
    return limit > 0 ? logits.map(*this) : logits;
  }

  template <int N>
  FASTOPS_DEVICE Vec<A, N> backward(const Vec<A, N>& grad_z, const Vec<A, N>& z) const {
    return limit > 0 ? grad_z * z.map([&](A value) { return derivative(value); }) : grad_z;
  }
};

}  // namespace fastops
