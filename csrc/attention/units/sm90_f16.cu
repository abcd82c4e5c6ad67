#include "attention/sm90_backward.cuh"
#include "attention/sm90_forward.cuh"

namespace fastops::attention {
template void launch_forward_sm90<f16, false>(const Gpu&, const Params&);
template void launch_backward_sm90<f16, false>(const Gpu&, const BackwardParams&);
}  // namespace fastops::attention
