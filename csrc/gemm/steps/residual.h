// z += residual
#pragma once

#include "gemm/step.h"

namespace fastops::gemm {

struct AddResidual : Step {
  static constexpr int kInputs = 1;
  static constexpr bool kIsBasic = true;
};

#if FASTOPS_DEVICE_CODE

template <typename Fragment>
FASTOPS_DEVICE void apply(const AddResidual&, Fragment& f) {
  f.z += f.next_input();
}

#endif

}  // namespace fastops::gemm
