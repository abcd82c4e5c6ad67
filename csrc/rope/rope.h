#pragma once

#include "common/dtype.h"
#include "common/gpu.h"

namespace fastops {

struct RopeParams {
  Buffer x, y;  // [batch, length, heads, head_size]; y is contiguous
  int64_t x_strides[4];
  Buffer cos, sin;           // [batch or 1, length, pairs], with contiguous rows
  int64_t table_strides[2];  // The first is 0 for one table.
  int64_t batch, length;
  int heads, head_size;
  int pairs, rotated_heads;  // Later columns and later heads are copied.
  bool interleaved, inverse;
};

void rope(const Gpu& gpu, const RopeParams& p);

}  // namespace fastops
