// The end of a scalar loss: each block leaves its sums of losses and of weights, and one block adds those up. Sums are
// doubles, in a fixed order, so that the result depends neither on scheduling nor on the number of terms.
#pragma once

#include "common/memory.cuh"
#include "common/reduce.cuh"
#include "common/runtime/launch.cuh"
#include "common/total.h"

namespace fastops {

constexpr int kTotalThreads = 256;

// The whole block must call it.
FASTOPS_DEVICE void leave_block_sums(LossSums* of_block, LossSums mine) {
  mine = {reduce_thread_row<Sum>(mine.losses), reduce_thread_row<Sum>(mine.weights)};
  if (threadIdx.x == 0) of_block[blockIdx.x] = mine;
}

template <typename A>
__global__ void __launch_bounds__(kTotalThreads) finish_total_kernel(Total p, int blocks) {
  ptx::await_previous_kernel();
  LossSums sums{};
  for (int i = threadIdx.x; i < blocks; i += kTotalThreads) {
    sums.losses += p.of_block[i].losses, sums.weights += p.of_block[i].weights;
  }
  const double losses = reduce_thread_row<Sum>(sums.losses), weights = reduce_thread_row<Sum>(sums.weights);
  const double divisor = p.divisor == Total::kByWeights ? weights : p.divisor;
  if (threadIdx.x > 0) return;
  write<A>(p.loss, 0, losses / divisor);
  write<A>(p.factor, 0, divisor == 0 ? 0 : 1 / divisor);
}

static inline void finish_total(const Gpu& gpu, const Total& p, int blocks) {
  launch(p.loss.dtype == DType::f64 ? finish_total_kernel<double> : finish_total_kernel<float>, gpu,
         {.blocks = 1, .threads = kTotalThreads, .starts_early = true}, p, blocks);
}

}  // namespace fastops
