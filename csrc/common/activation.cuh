// Activations, for elementwise kernels and GEMM epilogues alike. Each gives its value and its derivative together; the
// compiler drops the one that a kernel does not use.
#pragma once

#include "common/activation.h"
#include "common/math.cuh"

namespace fastops {

template <typename A>
struct Activated {
  A value, derivative;
};

// For a result that is rounded to a half type, one tanh replaces an exponential and a reciprocal.
template <typename Out, typename A>
FASTOPS_DEVICE A sigmoid_of_twice(A x) {
  if constexpr (is_half<Out>) {
    return 0.5f + 0.5f * ptx::tanh_approx(x);
  } else {
    return fast_reciprocal(1 + fast_exp(-2 * x));
  }
}

struct Relu {
  template <typename Out = float, typename A>
  static FASTOPS_DEVICE Activated<A> at(A x) {
    return {x <= 0 ? A(0) : x, x <= 0 ? A(0) : A(1)};  // In this order, so that NaN passes through.
  }
};

// relu(x)^2
struct Relu2 {
  template <typename Out = float, typename A>
  static FASTOPS_DEVICE Activated<A> at(A x) {
    const A positive = Relu::at(x).value;
    return {positive * positive, 2 * positive};
  }
};

// x * Phi(x)
struct Gelu {
  template <typename Out = float, typename A>
  static FASTOPS_DEVICE Activated<A> at(A x) {
    constexpr A kRootHalf = 0.7071067811865476, kNormalPeak = 0.3989422804014327;
    const A cumulative = A(0.5) + A(0.5) * erf(x * kRootHalf);
    return {x * cumulative, cumulative + x * kNormalPeak * fast_exp(A(-0.5) * x * x)};
  }
};

// x * (1 + tanh(u)) / 2 = x * sigmoid(2u), with u = sqrt(2 / pi) * (x + 0.044715 x^3)
struct GeluTanh {
  template <typename Out = float, typename A>
  static FASTOPS_DEVICE Activated<A> at(A x) {
    constexpr A kLinear = 1.5957691216057308, kCubic = 1.5957691216057308 * 0.044715;
    const A u = x * (kLinear / 2 + kCubic / 2 * (x * x)), gate = sigmoid_of_twice<Out>(u);
    const A value = x * gate;
    // value * (1 - gate). Near 1 that cancels, and the cubic magnifies the error beyond what float32 hides.
    const A shortfall = !is_half<Out> && u > 0 ? value * gate * fast_exp(-2 * u) : value - value * gate;
    return {value, gate + shortfall * (kLinear + 3 * kCubic * (x * x))};
  }
};

// x * sigmoid(x)
struct Silu {
  template <typename Out = float, typename A>
  static FASTOPS_DEVICE Activated<A> at(A x) {
    const A gate = sigmoid_of_twice<Out>(x / 2);
    const A value = x * gate;
    return {value, gate + (value - value * gate)};
  }
};

// Calls visit(Function{}) with the struct that `activation` names, on the host or on the device.
#pragma nv_exec_check_disable
template <typename Visit>
__host__ FASTOPS_DEVICE void with_activation(Activation activation, Visit&& visit) {
  switch (activation) {
    case Activation::relu: return visit(Relu{});
    case Activation::relu2: return visit(Relu2{});
    case Activation::gelu: return visit(Gelu{});
    case Activation::gelu_tanh: return visit(GeluTanh{});
    case Activation::silu: return visit(Silu{});
  }
}

}  // namespace fastops
