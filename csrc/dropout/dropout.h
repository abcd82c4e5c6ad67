#pragma once

#include "common/gpu.h"
#include "common/strided.h"

namespace fastops {

struct Mask {
  const int64_t* seed;
  double probability;  // of dropping
};

// x and y are contiguous, with `count` elements.
void drop_elements(const Gpu& gpu, Mask mask, Buffer y, Buffer x, int64_t count);

// One decision for each of the `count` elements of `factors`: a workspace in the accumulator type, which broadcasts to
// x.
void drop_groups(const Gpu& gpu, Mask mask, const Shape& shape, const Strided& y, const Strided& x,
                 const Strided& factors, int64_t count);

}  // namespace fastops
