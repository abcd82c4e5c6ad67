// Puts the winners back in order, after a hook on saved tensors has moved them. The copy family takes no bytes.
#include "common/integer.h"
#include "common/runtime/launch.cuh"
#include "pool/pool.h"

namespace fastops {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) pack_winners_kernel(ScatteredWinners from, uint8_t* packed, int64_t count) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= count) return;
  int64_t rest = index, offset = 0;
  FASTOPS_UNROLL
  for (int dim = 3; dim >= 0; --dim) {
    offset += rest % from.sizes[dim] * from.strides[dim];
    rest /= from.sizes[dim];
  }
  packed[index] = from.bytes[offset];
}

void pack_winners(const Gpu& gpu, const ScatteredWinners& scattered, uint8_t* packed, int64_t count) {
  launch(pack_winners_kernel, gpu, {.blocks = ceil_div(count, kThreads), .threads = kThreads}, scattered, packed,
         count);
}

}  // namespace fastops
