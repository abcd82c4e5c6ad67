// All that the binding and the kernel share. With no torch header here, nvcc takes seconds.
#pragma once

#include "common/dtype.h"
#include "common/gpu.h"

struct SnakeParams {
  fastops::Buffer x, out;
  fastops::Buffer grad;  // absent in forward
  int64_t count;
  double frequency;
};

void launch_snake(const fastops::Gpu& gpu, const SnakeParams& p);
