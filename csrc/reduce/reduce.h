#pragma once

#include "common/gpu.h"
#include "common/strided.h"

namespace fastops {

enum class Reduction { sum, max };

// Reduces the middle dimension of a contiguous [outer, length, inner], and divides by `divisor`.
struct ReduceParams {
  Reduction reduction;
  Buffer in, out;
  int64_t outer, length, inner;
  double divisor = 1;
  int64_t slices = 1;  // The output is [outer, slices, inner]: each slice takes its share of the length.
};

// How many slices it takes for a small output to fill the GPU.
int64_t slices_for(const Gpu& gpu, const ReduceParams& p);

void reduce(const Gpu& gpu, const ReduceParams& p);

// The gradient of a maximum is shared equally among the elements that reach it. `ties` is in the accumulator type.
void mark_maxima(const Gpu& gpu, const Shape& shape, const Strided& marks, const Strided& x, const Strided& maximum);
void share_among_marks(const Gpu& gpu, const Shape& shape, const Strided& marks, const Strided& grad,
                       const Strided& ties);

}  // namespace fastops
