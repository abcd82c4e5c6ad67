#include "gemm/sm90.cuh"

namespace fastops::gemm {
template void launch_sm90<float, TileName::tf32_ping_pong>(const Gpu&, const Job&);
template void launch_sm90<float, TileName::wide>(const Gpu&, const Job&);
}  // namespace fastops::gemm
