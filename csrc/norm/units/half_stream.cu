#include "norm/backward.cuh"
#include "norm/forward.cuh"

namespace fastops {
template void launch_norm_forward<float, bf16>(const Gpu&, const NormParams&);
template int64_t launch_norm_backward<float, bf16>(const Gpu&, const NormBackwardParams&, bool);
template void launch_norm_forward<float, f16>(const Gpu&, const NormParams&);
template int64_t launch_norm_backward<float, f16>(const Gpu&, const NormBackwardParams&, bool);
}  // namespace fastops
