#pragma once

#include <span>

#include "common/gpu.h"
#include "common/strided.h"

namespace fastops {

// Any float type to any other; an integer type only to itself.
void copy(const Gpu& gpu, const Shape& shape, const Strided& out, const Strided& source);

struct Part {
  Buffer source;
  void* out;
  int64_t size;
};

// Contiguous arrays, between float types that accumulate alike.
void copy_parts(const Gpu& gpu, DType out_dtype, std::span<const Part> parts);

}  // namespace fastops
