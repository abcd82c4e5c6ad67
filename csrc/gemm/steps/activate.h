// z = f(z), and f'(z) as an extra output.
//
// Backward gets the derivative rather than z. It takes the same bytes, and leaves backward a mere product.
#pragma once

#include "common/activation.h"
#include "gemm/step.h"

#if FASTOPS_DEVICE_CODE
#include "common/activation.cuh"
#endif

namespace fastops::gemm {

struct Activate : Step {
  static constexpr int kExtraOutputs = 1;
  Activation function;
};

#if FASTOPS_DEVICE_CODE

template <typename Function>
struct ActivateWith : Activate {};

template <typename Visit>
FASTOPS_DEVICE void specialize(const Activate& step, Visit&& visit) {
  with_activation(step.function, [&]<typename Function>(Function) FASTOPS_INLINE { visit(ActivateWith<Function>{}); });
}

template <typename Function, typename Fragment>
FASTOPS_DEVICE void apply(const ActivateWith<Function>&, Fragment& f) {
  auto& derivatives = f.next_output();
  FASTOPS_UNROLL
  for (int i = 0; i < Fragment::kSize; ++i) {
    const auto [value, derivative] = Function::template at<typename Fragment::Out>(f.z[i]);
    f.z[i] = value, derivatives[i] = derivative;
  }
}

#endif

}  // namespace fastops::gemm
