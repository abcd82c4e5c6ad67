// Scalar mathematics for float and double. Float takes the special-function unit; double stays exact, so that gradcheck
// can run on the real kernels.
#pragma once

#include <limits>

#include "common/ptx/scalar.cuh"

namespace fastops {

constexpr double kLog2e = 1.4426950408889634;

template <typename A>
constexpr A kInfinity = std::numeric_limits<A>::infinity();

FASTOPS_DEVICE float fast_exp(float x) { return ptx::exp2_approx(x * float(kLog2e)); }
FASTOPS_DEVICE double fast_exp(double x) { return exp(x); }

FASTOPS_DEVICE float fast_reciprocal(float x) { return ptx::reciprocal_approx(x); }
FASTOPS_DEVICE double fast_reciprocal(double x) { return 1 / x; }

// What to subtract before exponentiating: a wholly masked row must not compute -inf - -inf.
template <typename A>
FASTOPS_DEVICE A finite_or_zero(A maximum) {
  return maximum == -kInfinity<A> ? A(0) : maximum;
}

template <typename T>
FASTOPS_DEVICE Accumulator<T> widen(T value) {
  if constexpr (is_half<T>) {
    return ptx::widen(value);
  } else {
    return value;
  }
}

template <typename T, typename A>
FASTOPS_DEVICE T narrow(A value) {
  if constexpr (is_half<T>) {
    return T{static_cast<uint16_t>(ptx::narrow_pair<T>(static_cast<float>(value), 0.f))};
  } else {
    return static_cast<T>(value);
  }
}

}  // namespace fastops
