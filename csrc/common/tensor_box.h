// What TMA is told about a tensor of 16-bit elements.
#pragma once

#include <cstdint>

namespace fastops {

// Dimensions run from the innermost, which is contiguous. A box is 64 elements wide and `box_rows` high, and lands in
// shared memory with the 128-byte swizzle.
struct TensorBox {
  const void* data;
  int64_t sizes[4];
  int64_t strides[3];  // of dimensions 1 to 3, in elements; multiples of 8
  int box_rows;
  int box_depths[2] = {1, 1};  // in dimensions 2 and 3
  int steps[3] = {1, 1, 1};    // in dimensions 1 to 3: a box takes every step-th element
};

struct Coordinates {
  int values[4];
  constexpr int operator[](int dim) const { return values[dim]; }
};

}  // namespace fastops
