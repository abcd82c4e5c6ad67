// What TMA is told about a tensor.
#pragma once

#include "common/dtype.h"

namespace fastops {

// Dimensions run from the innermost, which is contiguous. A box is 128 bytes wide and `box_rows` high, and lands in
// shared memory with the 128-byte swizzle.
struct TensorBox {
  const void* data;
  int64_t sizes[4];
  int64_t strides[3];  // of dimensions 1 to 3, in elements; multiples of 16 bytes
  int box_rows;
  int box_depths[2] = {1, 1};   // in dimensions 2 and 3
  int steps[3] = {1, 1, 1};     // in dimensions 1 to 3: a box takes every step-th element
  DType dtype = DType::f16;     // Loads and stores need only its size.
  bool rounds_to_tf32 = false;  // as it loads float32. wgmma would truncate, which shrinks every product.
  // An optional fifth dimension, of which a box takes one place.
  int64_t outermost_size = 0, outermost_stride = 0;
};

struct Coordinates {
  int values[4];
  constexpr int operator[](int dim) const { return values[dim]; }
};

// In a tensor that has the fifth dimension.
struct Coordinates5 {
  Coordinates inner;
  int outermost;
};

}  // namespace fastops
