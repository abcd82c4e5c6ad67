// out += z, as when a weight's gradient is added to those of earlier batches.
//
// That is a residual which is read from the output, so no kernel holds code of its own for it. But the tiles that suit
// a weight's gradient cannot hide the wait for that read. Where TMA stores the output, it therefore does the addition
// too, in L2. Each element gets one addition, so the result is reproducible; a half type rounds z before it.
#pragma once

#include "gemm/epilogue.h"

namespace fastops::gemm {

// For an epilogue that has its output, and no chain.
inline void accumulate(Epilogue& e, DType operands) {
  e.set_chain(operands, AddResidual{});
  e.inputs[0] = e.outputs[0];
  e.accumulates = true;
}

// For a kernel whose stores add.
inline void leave_accumulation_to_stores(Epilogue& e, DType operands) {
  if (e.accumulates) e.set_chain(operands);
}

}  // namespace fastops::gemm
