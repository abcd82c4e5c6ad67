#include "norm/backward.cuh"
#include "norm/forward.cuh"

namespace fastops {
template void launch_norm_forward<float, float>(const Gpu&, const NormParams&);
template int64_t launch_norm_backward<float, float>(const Gpu&, const NormBackwardParams&, bool);
template void launch_norm_forward<double, double>(const Gpu&, const NormParams&);
template int64_t launch_norm_backward<double, double>(const Gpu&, const NormBackwardParams&, bool);
}  // namespace fastops
