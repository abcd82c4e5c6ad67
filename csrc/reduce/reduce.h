#pragma once

#include "common/dtype.h"
#include "common/gpu.h"

namespace fastops {

struct SumParams {
  Buffer in, out;
  int64_t outer, rows, cols;
  int64_t slices = 1;
  Buffer partial;  // [outer, slices, cols], if there are several slices
};

// How many ways to split the rows, so that a small output still fills the GPU.
int64_t sum_slices(const Gpu& gpu, const SumParams& p);

void sum(const Gpu& gpu, const SumParams& p);

}  // namespace fastops
