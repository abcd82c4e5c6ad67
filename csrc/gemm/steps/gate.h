// z *= up, where up is the product with a second weight. A gated tile spends half its width on each weight.
//
// It follows a step that saves a derivative, and extends that by the product rule: the two extra outputs are the
// result's derivatives by the first product and by the second.
#pragma once

#include "gemm/step.h"

namespace fastops::gemm {

struct Gate : Step {
  static constexpr int kExtraOutputs = 1;
  static constexpr bool kIsGated = true;
};

#if FASTOPS_DEVICE_CODE

template <typename Fragment>
FASTOPS_DEVICE void apply(const Gate&, Fragment& f) {
  f.last_output() *= f.up;
  f.next_output() = f.z;
  f.z *= f.up;
}

#endif

}  // namespace fastops::gemm
