#pragma once

#include <span>

#include "common/gpu.h"
#include "common/strided.h"

namespace fastops {

// Any float type to any other; an integer type only to itself.
void copy(const Gpu& gpu, const Shape& shape, const Strided& out, const Strided& source);

struct Part {
  Buffer buffer;
  int64_t size;
};

// Of float types that accumulate alike.
void join(const Gpu& gpu, Buffer out, std::span<const Part> parts);

}  // namespace fastops
