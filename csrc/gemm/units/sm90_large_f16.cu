#include "gemm/sm90.cuh"

namespace fastops::gemm {
template void launch_sm90<f16, TileName::wide>(const Gpu&, const Job&);
template void launch_sm90<f16, TileName::square>(const Gpu&, const Job&);
}  // namespace fastops::gemm
