// Four rows of a product of two matrices that are the size of a weight, by one block, in exact float32.
//
// threadIdx.x runs across the columns, four at a time, and threadIdx.y down the sum. Bound by one multiprocessor's
// reads of L2.
#pragma once

#include "common/memory.cuh"
#include "common/reduce.cuh"
#include "common/runtime/launch.cuh"
#include "folding/folding.h"

namespace fastops::folding {

constexpr int kProductThreads = 512, kBlockRows = 4;
static_assert(kMostInputs <= 4 * kProductThreads);

using Four = Vec<float, 4>;
using Rows = Vec<Four, kBlockRows>;

inline LaunchShape small_product_shape(int rows, int cols) {
  const int threads = next_power_of_two(cols / 4);
  return {
      .blocks = rows / kBlockRows, .threads = threads, .thread_rows = kProductThreads / threads, .starts_early = true};
}

// A thread's four columns. One that has none repeats the last, and must not count them.
struct Columns {
  bool exist;
  int first;

  FASTOPS_DEVICE Columns(int cols) : exist(4 * threadIdx.x < cols), first(smaller(4 * threadIdx.x, cols - 4)) {}

  // Whether the thread receives results of the product.
  FASTOPS_DEVICE bool are_final() const { return exist && threadIdx.y == 0; }

  // Over all columns, for the threads that share threadIdx.y.
  FASTOPS_DEVICE float dot(const Four& a, const Four& b) const {
    return reduce_thread_row<Sum>(exist ? (a * b).sum() : 0);
  }
};

template <typename T>
FASTOPS_DEVICE Four four_at(const T* address) {
  return load_aligned<4>(address).unpack();
}

// What one step of the sum loads.
template <typename Left, typename Right>
struct Term {
  Left left;
  Right right;
  float factor;
};

// This thread's share of a sum over i. fetch(i) only loads, so that a batch is in flight at once, and from that
// factors(term) gives a value for each row and one for each of the thread's columns.
template <typename Fetch, typename Factors>
FASTOPS_DEVICE Rows partial_product(int depth, Fetch&& fetch, Factors&& factors) {
  constexpr int kBatch = 8;
  Rows total{};
  for (int first = threadIdx.y; first < depth; first += kBatch * blockDim.y) {
    decltype(fetch(0)) loaded[kBatch];
    each_index<kBatch>([&](int i) { loaded[i] = fetch(smaller(first + i * blockDim.y, depth - 1)); });
    each_index<kBatch>([&](int i) {
      const Vec<Four, 2> pair = factors(loaded[i]);
      const Four of_rows = pair[0].first(first + i * blockDim.y < depth ? kBlockRows : 0, 0);
      each_index<kBlockRows>([&](int row) { total[row] += pair[1] * of_rows[row]; });
    });
  }
  return total;
}

}  // namespace fastops::folding
