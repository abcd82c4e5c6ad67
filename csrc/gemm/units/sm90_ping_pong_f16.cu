#include "gemm/sm90.cuh"

namespace fastops::gemm {
template void launch_sm90<f16, TileName::ping_pong>(const Gpu&, const Job&);
}
