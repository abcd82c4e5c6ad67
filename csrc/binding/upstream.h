#pragma once

#include "binding/call.h"
#include "common/upstream.h"

namespace fastops {

// `grad` has an element for each row, or one for all.
inline Upstream upstream_of(Call& call, const MaybeTensor& grad, const MaybeTensor& factor, int64_t rows,
                            DType accumulator, double constant = 1) {
  const bool is_shared = grad && grad->numel() == 1;
  return {call.side_operand(grad, is_shared ? 1 : rows, accumulator), call.side_operand(factor, 1, accumulator),
          is_shared ? 0 : 1, constant};
}

}  // namespace fastops
