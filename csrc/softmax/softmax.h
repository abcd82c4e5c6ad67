// Softmax and its logarithm, over contiguous rows.
#pragma once

#include "common/dtype.h"
#include "common/gpu.h"

namespace fastops {

struct SoftmaxParams {
  Buffer x, y;
  int64_t rows, cols;
  bool log;
};

void softmax_forward(const Gpu& gpu, const SoftmaxParams& p);

struct SoftmaxBackwardParams {
  Buffer grad_y, y, grad_x;
  int64_t rows, cols;
  bool log;
};

void softmax_backward(const Gpu& gpu, const SoftmaxBackwardParams& p);

}  // namespace fastops
