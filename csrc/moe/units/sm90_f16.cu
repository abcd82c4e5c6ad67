#include "moe/sm90.cuh"

namespace fastops::moe {
template void launch_sm90<f16>(const Gpu&, const GroupedTask&);
}
