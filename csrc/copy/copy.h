#pragma once

#include "common/gpu.h"
#include "common/strided.h"

namespace fastops {

// Any float type to any other; an integer type only to itself.
void copy(const Gpu& gpu, const Shape& shape, const Strided& out, const Strided& source);

}  // namespace fastops
