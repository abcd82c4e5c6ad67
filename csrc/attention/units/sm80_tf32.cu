#include "attention/sm80_backward.cuh"
#include "attention/sm80_forward.cuh"

namespace fastops::attention {
template void launch_forward_sm80<Tf32, true>(const Gpu&, const Params&);
template void launch_backward_sm80<Tf32, true>(const Gpu&, const BackwardParams&);
}  // namespace fastops::attention
