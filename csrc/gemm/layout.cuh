#pragma once

#include "common/device.cuh"
#include "gemm/gemm.h"

namespace fastops::gemm {

// Calls visit(transpose A, transpose B) with constants. One kernel holds all four mainloops, since they are short, and
// the epilogue that they share is not.
template <bool kCanTranspose = true, typename Visit>
FASTOPS_DEVICE void with_layout(const Problem& p, Visit&& visit) {
  if constexpr (!kCanTranspose) {
    visit(Constant<false>{}, Constant<false>{});
  } else if (p.a.transposed) {
    p.b.transposed ? visit(Constant<true>{}, Constant<true>{}) : visit(Constant<true>{}, Constant<false>{});
  } else {
    p.b.transposed ? visit(Constant<false>{}, Constant<true>{}) : visit(Constant<false>{}, Constant<false>{});
  }
}

}  // namespace fastops::gemm
