#include "moe/sm80.cuh"

namespace fastops::moe {
template void launch_sm80<float>(const Gpu&, const GroupedTask&);
}
