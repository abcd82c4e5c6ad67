// The arithmetic that forward and backward share. Backward computes z again, and must land on the same side of zero.
#pragma once

#include "batch_norm/walk.cuh"

namespace fastops {

template <typename W>
struct Affine {
  using A = typename W::A;
  using Values = typename W::Values;

  Values mean, scale, bias;

  static FASTOPS_DEVICE Vec<A, 3> of_channel(const Normalization& norm, int64_t channel, int64_t statistic) {
    const A mean = read<A>(norm.mean, statistic), variance = read<A>(norm.variance, statistic);
    const A weight = norm.weight ? read<A>(norm.weight, channel) : 1,
            bias = norm.bias ? read<A>(norm.bias, channel) : 0;
    return {mean, weight * rsqrt(variance + A(norm.eps)), bias};
  }

  static FASTOPS_DEVICE Affine of(const W& walk, const Normalization& norm) {
    const auto rows = walk.template coefficients<3>(
        [&](int64_t channel, int64_t statistic) { return of_channel(norm, channel, statistic); });
    return {rows[0], rows[1], rows[2]};
  }

  // The mean is not folded into the bias, where a large one would cancel.
  FASTOPS_DEVICE Values operator()(const Values& x) const {
    return Values::from([&](int i) { return fma(x[i] - mean[i], scale[i], bias[i]); });
  }
};

// pick(index, the activation at z[index]) for each element.
template <typename W, typename Pick>
FASTOPS_DEVICE typename W::Values map_activated(Activation activation, const typename W::Values& z, Pick&& pick) {
  typename W::Values result;
  const auto run = [&]<typename Function>(Function)
                       FASTOPS_INLINE { result = W::Values::from([&](int i) { return pick(i, Function::at(z[i])); }); };
  if constexpr (W::kTuned) {
    run(typename W::TunedActivation{});
  } else {
    with_activation(activation, run);
  }
  return result;
}

}  // namespace fastops
