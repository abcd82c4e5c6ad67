// The norm family's forward, which also finds the tensorwise scale of its result.
#pragma once

#include "norm/norm.h"

namespace fastops::float8 {

// The scale is the largest of kMostPartialScales, since one place could not take an atomic from every warp in time.
void norm_forward(const Gpu& gpu, const NormParams& p, float* partial_scales);

}  // namespace fastops::float8
