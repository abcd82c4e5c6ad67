#pragma once

#include "common/dtype.h"
#include "common/gpu.h"

namespace fastops {

struct LossSums {
  double losses, weights;
};

inline int max_total_blocks(const Gpu& gpu) { return 4 * gpu.multiprocessors; }

// loss = the sum of the losses / divisor
struct Total {
  static constexpr double kByWeights = -1;

  LossSums* of_block;  // workspace: max_total_blocks()
  double divisor;      // or kByWeights, for the sum of the weights
  Buffer loss;
  Buffer factor;  // 1 / divisor, or 0 if that is 0: the derivative by each loss
};

}  // namespace fastops
