// LoRA's small matrices: into the padded operands of a product, and their gradients.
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
  // If not 0, the source is the sum of so many float32 matrices. Their rows are padded to eight, as is first_col.
  int shares = 0;
  int64_t share_stride = 0;
};

// All buffers accumulate alike.
void place(const Gpu& gpu, std::span<const Placement> placements);

// One adapter's columns of a wide matrix W, and its two products with them. Either may be absent.
struct Band {
  int64_t first_col;
  int cols, ranks;
  const void* b;    // [cols, ranks], for W b
  const void* low;  // [rows, ranks], for W^T low
  float* row_sums;  // [tile across][rows][padded ranks]: shares of W b
  float* col_sums;  // [tile down][cols][padded ranks] by the strides below: shares of W^T low
  int64_t col_sums_strides[3];
};

// In a half type, with every row on 16 bytes.
struct ThinProducts {
  static constexpr int kMostBands = 4, kMostRanks = 32, kTileCols = 256, kStageRows = 32;

  Buffer wide;
  int64_t wide_stride, thin_stride;
  int rows, tile_rows, padded_ranks;  // The last is 16 or 32.
  Band bands[kMostBands];
  int count = 0;
};

void multiply(const Gpu& gpu, const ThinProducts& p);

}  // namespace fastops::lora
