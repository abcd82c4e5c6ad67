// The tensor-core kernels, each pair of arguments in a unit of its own so that they build in parallel.
#pragma once

#include "attention/attention.h"

namespace fastops::attention {

template <typename T, bool kModified>
void launch_forward_sm90(const Gpu& gpu, const Params& p);
template <typename T, bool kModified>
void launch_backward_sm90(const Gpu& gpu, const BackwardParams& p);
template <typename T, bool kModified>
void launch_forward_sm80(const Gpu& gpu, const Params& p);
template <typename T, bool kModified>
void launch_backward_sm80(const Gpu& gpu, const BackwardParams& p);
template <typename T, bool kModified>
void launch_delta_sm80(const Gpu& gpu, const BackwardParams& p);

}  // namespace fastops::attention
