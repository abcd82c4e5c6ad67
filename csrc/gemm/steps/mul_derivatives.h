// The chain rule, with the derivatives that Activate or Gate saved: one output for each, which is z times it.
#pragma once

#include "gemm/step.h"

namespace fastops::gemm {

template <int kCount>
struct MulDerivatives : Step {
  static constexpr int kInputs = kCount, kExtraOutputs = kCount - 1;
};

#if FASTOPS_DEVICE_CODE

template <int kCount, typename Fragment>
FASTOPS_DEVICE void apply(const MulDerivatives<kCount>&, Fragment& f) {
  const auto grad = f.z;
  f.z = grad * f.next_input();
  FASTOPS_UNROLL
  for (int i = 1; i < kCount; ++i) f.next_output() = grad * f.next_input();
}

#endif

}  // namespace fastops::gemm
