#include "float8/sm90.cuh"

namespace fastops::float8 {
template void launch_sm90<bf16, gemm::TileName::ping_pong>(const Gpu&, gemm::Job, const Scaling&);
}  // namespace fastops::float8
