// The mathematics of the epilogues, one element at a time. Every kernel of the family runs these.
#pragma once

#include "common/activation.cuh"
#include "common/vec.cuh"
#include "gemm/gemm.h"

namespace fastops::gemm {

template <int kIn, int kOut, bool kIsGated = false>
struct Signature {
  static constexpr int kInputs = kIn, kOutputs = kOut;
  static constexpr bool kGated = kIsGated;
};

struct Plain : Signature<0, 1> {
  template <typename Out, typename A>
  static FASTOPS_DEVICE Vec<A, 1> apply(A z, A, A, A) {
    return {z};
  }
};

struct AddResidual : Signature<1, 1> {
  template <typename Out, typename A>
  static FASTOPS_DEVICE Vec<A, 1> apply(A z, A, A residual, A) {
    return {z + residual};
  }
};

// Backward gets the slope rather than z. It takes the same bytes, and leaves backward a mere product.
template <typename Function>
struct Activate : Signature<0, 2> {
  template <typename Out, typename A>
  static FASTOPS_DEVICE Vec<A, 2> apply(A z, A, A, A) {
    const auto [value, slope] = Function::template at<Out>(z);
    return {value, slope};
  }
};

template <typename Function>
struct Gate : Signature<0, 3, true> {
  template <typename Out, typename A>
  static FASTOPS_DEVICE Vec<A, 3> apply(A z, A up, A, A) {
    const auto [value, slope] = Function::template at<Out>(z);
    return {value * up, slope * up, value};
  }
};

struct Chain : Signature<1, 1> {
  template <typename Out, typename A>
  static FASTOPS_DEVICE Vec<A, 1> apply(A z, A, A slope, A) {
    return {z * slope};
  }
};

struct ChainGate : Signature<2, 2> {
  template <typename Out, typename A>
  static FASTOPS_DEVICE Vec<A, 2> apply(A z, A, A gate_slope, A up_slope) {
    return {z * gate_slope, z * up_slope};
  }
};

// Calls visit(Function{}) with the struct that the epilogue names.
#pragma nv_exec_check_disable
template <bool kAll, typename Visit>
__host__ FASTOPS_DEVICE void with_fusion(const Epilogue& e, Visit&& visit) {
  if (e.fusion == Fusion::none) return visit(Plain{});
  if (e.fusion == Fusion::residual) return visit(AddResidual{});
  if constexpr (kAll) {
    if (e.fusion == Fusion::chain) return visit(Chain{});
    if (e.fusion == Fusion::chain_gate) return visit(ChainGate{});
    with_activation(e.activation, [&]<typename Function>(Function) FASTOPS_INLINE {
      e.fusion == Fusion::gate ? visit(Gate<Function>{}) : visit(Activate<Function>{});
    });
  }
}

}  // namespace fastops::gemm
