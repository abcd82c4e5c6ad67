#include "gemm/sm90.cuh"

namespace fastops::gemm {
template void launch_sm90<bf16, TileName::ping_pong>(const Gpu&, const Job&);
}
