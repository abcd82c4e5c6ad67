#pragma once

#include "common/dtype.h"

namespace fastops {

// The gradient of a row's loss: grad[row * stride] * factor[0] * constant. The buffers are optional.
struct Upstream {
  Buffer grad, factor;
  int64_t stride = 0;
  double constant = 1;
};

}  // namespace fastops
