#include "moe/sm80.cuh"

namespace fastops::moe {
template void launch_sm80<bf16>(const Gpu&, const GroupedTask&);
}
