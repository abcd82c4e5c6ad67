#include "gemm/sm90_pair.cuh"

namespace fastops::gemm {
template void launch_sm90_pair<bf16>(const Gpu&, const Job&, const Job&);
template void launch_sm90_pair<f16>(const Gpu&, const Job&, const Job&);
}  // namespace fastops::gemm
