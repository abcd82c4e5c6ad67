#include "float8/sm80.cuh"

namespace fastops::float8 {
template void launch_sm80<f16>(const Gpu&, const gemm::Job&, const Scaling&);
}  // namespace fastops::float8
