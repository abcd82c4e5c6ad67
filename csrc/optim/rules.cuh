// The update rules, one element at a time. Each advances the element's state and returns its direction, of which the
// step subtracts lr times from the parameter.
//
// A rule is made once for each thread, from its constants, its tensor's step count and which of the states exist.
#pragma once

#include "common/math.cuh"
#include "common/ptx/quantize.cuh"
#include "optim/optim.h"

namespace fastops {

// b = momentum b + (1 - dampening) g, except that the first b is g
template <typename A>
struct Sgd {
  static constexpr int kUsedStates = 1;
  A momentum, rate;
  bool has_buffer, nesterov;

  FASTOPS_DEVICE Sgd(const double (&constants)[3], A step, const bool (&has)[kStates])
      : momentum(constants[0]), rate(step == 1 ? 1 : 1 - constants[1]), has_buffer(has[0]), nesterov(constants[2]) {}

  FASTOPS_DEVICE A operator()(A g, A (&state)[kStates]) const {
    A& buffer = state[0];
    if (!has_buffer) return g;
    buffer = momentum * buffer + rate * g;
    return nesterov ? g + momentum * buffer : buffer;
  }
};

// m = beta1 m + (1 - beta1) g;  v = beta2 v + (1 - beta2) g^2
// direction = m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps)
// With coarse state an exact root would be wasted, and memory would not hide its cost.
template <typename A, bool kIsCoarse = false>
struct Adam {
  static constexpr int kUsedStates = 3;
  A rate1, beta2, rate2, eps, mean_scale, root_scale;
  bool amsgrad;

  FASTOPS_DEVICE Adam(const double (&constants)[3], A step, const bool (&has)[kStates])
      : rate1(1 - constants[0]),
        beta2(constants[1]),
        rate2(1 - constants[1]),
        eps(constants[2]),
        mean_scale(1 / bias_correction(rate1, step)),
        root_scale(rsqrt(bias_correction(rate2, step))),
        amsgrad(has[2]) {}

  // 1 - beta^t, without cancelling while beta^t is near 1.
  static FASTOPS_DEVICE A bias_correction(A rate, A step) { return -expm1(step * log1p(-rate)); }

  FASTOPS_DEVICE A operator()(A g, A (&state)[kStates]) const {
    auto& [mean, square, largest] = state;
    mean += (g - mean) * rate1;
    square = beta2 * square + rate2 * g * g;
    largest = amsgrad && square < largest ? largest : square;
    const A root = kIsCoarse && sizeof(A) == 4 ? ptx::sqrt_approx(largest) : sqrt(largest);
    return mean * mean_scale * fast_reciprocal(root * root_scale + eps);
  }
};

// v = alpha v + (1 - alpha) g^2, less the square of such a mean of g if centered
// direction = g / (sqrt(v) + eps), plus momentum times the last direction
template <typename A>
struct RmsProp {
  static constexpr int kUsedStates = 3;
  A alpha, rate, eps, momentum;
  bool centered;

  FASTOPS_DEVICE RmsProp(const double (&constants)[3], A, const bool (&has)[kStates])
      : alpha(constants[0]), rate(1 - constants[0]), eps(constants[1]), momentum(constants[2]), centered(has[2]) {}

  FASTOPS_DEVICE A operator()(A g, A (&state)[kStates]) const {
    auto& [square, buffer, mean] = state;
    square = alpha * square + rate * g * g;
    if (centered) mean += (g - mean) * rate;
    return buffer = momentum * buffer + g * fast_reciprocal(sqrt(square - mean * mean) + eps);
  }
};

// direction = scale g, where g has been through muon.cu and the Newton-Schulz iteration
template <typename A>
struct Muon {
  static constexpr int kUsedStates = 0;
  A scale;

  FASTOPS_DEVICE Muon(const double (&constants)[3], A, const bool (&)[kStates]) : scale(constants[0]) {}

  FASTOPS_DEVICE A operator()(A g, A (&)[kStates]) const { return scale * g; }
};

}  // namespace fastops
