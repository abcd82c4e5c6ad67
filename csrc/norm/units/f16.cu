#include "norm/backward.cuh"
#include "norm/forward.cuh"

namespace fastops {
template void launch_norm_forward<f16, f16>(const Gpu&, const NormParams&);
template int64_t launch_norm_backward<f16, f16>(const Gpu&, const NormBackwardParams&, bool);
}  // namespace fastops
