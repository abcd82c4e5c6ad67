// Every activation, as its value and its derivative. A new one is a case in with_curve(), and a line in each of
// CurveKind, kCurveNames and curves.py.
#pragma once

#include "common/activation.cuh"
#include "elementwise/elementwise.h"

namespace fastops {

// NaN passes through, which fmin and fmax would swallow.
template <typename A>
FASTOPS_DEVICE A clamp(A x, int low, int high) {
  return x < low ? A(low) : x > high ? A(high) : x;
}

template <typename A>
FASTOPS_DEVICE A logistic(A x) {
  return fast_reciprocal(1 + fast_exp(-x));
}

// With e = exp(x) and n = e (e + 2), tanh(softplus(x)) = n / (n + 2). From x = 20 on, that is 1 even in float64.
template <typename A>
FASTOPS_DEVICE Activated<A> mish(A x) {
  const A bounded = x > 20 ? A(20) : x, e = fast_exp(bounded), n = e * (e + 2), r = fast_reciprocal(n + 2);
  return {x * (n * r), n * r + 4 * bounded * (e * r) * ((e + 1) * r)};
}

template <typename A>
FASTOPS_DEVICE Activated<A> softplus(A x, A beta, A per_beta, A threshold) {
  const A z = beta * x;
  if (z > threshold) return {x, 1};
  return {(fmax(z, A(0)) + log1p(fast_exp(-fabs(z)))) * per_beta, logistic(z)};
}

// Calls visit(function from A to Activated<A>).
template <typename A, typename Visit>
FASTOPS_DEVICE void with_curve(CurveKind kind, A alpha, A threshold, Visit&& visit) {
  using Result = Activated<A>;
  constexpr A kSixth = 1.0 / 6;
  switch (kind) {
    case CurveKind::relu: return visit([](A x) { return Relu::at(x); });
    case CurveKind::relu2: return visit([](A x) { return Relu2::at(x); });
    case CurveKind::gelu: return visit([](A x) { return Gelu::at(x); });
    case CurveKind::gelu_tanh: return visit([](A x) { return GeluTanh::at(x); });
    case CurveKind::silu: return visit([](A x) { return Silu::at(x); });
    case CurveKind::mish: return visit([](A x) { return mish(x); });
    case CurveKind::relu6: return visit([](A x) { return Result{clamp(x, 0, 6), A(!(x <= 0 || x >= 6))}; });
    case CurveKind::leaky_relu: return visit([=](A x) { return x > 0 ? Result{x, 1} : Result{alpha * x, alpha}; });
    case CurveKind::elu:
      return visit([=](A x) { return x > 0 ? Result{x, 1} : Result{alpha * expm1(x), alpha * fast_exp(x)}; });
    case CurveKind::softplus:
      return visit([=, per_beta = 1 / alpha](A x) { return softplus(x, alpha, per_beta, threshold); });
    case CurveKind::sigmoid: return visit([](A x) { return Result{logistic(x), logistic(x) * logistic(-x)}; });
    case CurveKind::tanh: return visit([](A x) { return Result{tanh(x), 4 * logistic(2 * x) * logistic(-2 * x)}; });
    case CurveKind::sigmoid_output: return visit([](A y) { return Result{y, y * (1 - y)}; });
    case CurveKind::tanh_output: return visit([](A y) { return Result{y, (1 - y) * (1 + y)}; });
    case CurveKind::hardswish:
      return visit([](A x) {
        return Result{x * (clamp(x + 3, 0, 6) * kSixth), x <= -3 ? A(0) : x >= 3 ? A(1) : x * (2 * kSixth) + A(0.5)};
      });
    case CurveKind::hardsigmoid:
      return visit([](A x) { return Result{clamp(x + 3, 0, 6) * kSixth, fabs(x) < 3 ? kSixth : A(0)}; });
  }
  __builtin_unreachable();
}

}  // namespace fastops
