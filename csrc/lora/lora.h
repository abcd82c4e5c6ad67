// Moves LoRA's small matrices into the padded operands of a product, and their gradients out again.
#pragma once

#include <span>

#include "common/dtype.h"
#include "common/gpu.h"

namespace fastops::lora {

// out = scale * source, and zero around it. The source's corner is at (first_row, first_col).
struct Placement {
  Buffer out, source;
  int64_t out_stride, source_strides[2];
  int rows, cols;  // of out
  int first_row, first_col, source_rows, source_cols;
  double scale;
};

// All buffers accumulate alike.
void place(const Gpu& gpu, std::span<const Placement> placements);

}  // namespace fastops::lora
