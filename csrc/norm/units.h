// The launchers for a branch of one type and a stream of another. They are instantiated in units/, so that they build
// in parallel.
#pragma once

#include "norm/norm.h"

namespace fastops {

template <typename Branch, typename Stream>
void launch_norm_forward(const Gpu& gpu, const NormParams& p);

// Returns the number of partial rows. Without `launches`, that is all it does.
template <typename Branch, typename Stream>
int64_t launch_norm_backward(const Gpu& gpu, const NormBackwardParams& p, bool launches);

}  // namespace fastops
