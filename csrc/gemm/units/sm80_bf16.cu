#include "gemm/sm80.cuh"

namespace fastops::gemm {
template void launch_sm80<bf16>(const Gpu&, const Job&);
}
