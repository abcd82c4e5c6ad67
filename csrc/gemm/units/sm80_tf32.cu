#include "gemm/sm80.cuh"

namespace fastops::gemm {
template void launch_sm80<float>(const Gpu&, const Job&);
}
