// What the first pass of a backward sums for each channel, and what the second makes of it.
#pragma once

#include "batch_norm/affine.cuh"

namespace fastops {

template <typename A, int N>
struct GradientSums {
  static constexpr int kRows = 2;

  Vec<A, N> plain, centered;  // of g, and of g * (x - mean)
  A padding;                  // An odd size spreads a block's sums over the banks of shared memory.

  static FASTOPS_DEVICE GradientSums at(const A* column, int64_t pitch) { return {{column[0]}, {column[pitch]}}; }

  FASTOPS_DEVICE Vec<A, N> row(int index) const { return index == 0 ? plain : centered; }

  FASTOPS_DEVICE void operator+=(const GradientSums& other) { plain += other.plain, centered += other.centered; }
};

// The two terms of ChannelGradients::through_statistics.
template <typename A>
FASTOPS_DEVICE Vec<A, 2> statistics_terms(const Normalization& norm, Buffer through_statistics, int64_t statistic) {
  const int64_t pitch = norm.shape.samples * norm.shape.channels;
  return Vec<A, 2>::from(
      [&](int row) { return through_statistics ? through_statistics.as<A>()[row * pitch + statistic] : 0; });
}

}  // namespace fastops
