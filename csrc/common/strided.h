// The index space of an elementwise op: one shape, and a set of strides for each operand.
#pragma once

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "common/dtype.h"

namespace fastops {

// An operand that is already broadcast to the op's shape. Strides count elements, outermost first.
struct Strided {
  Buffer buffer;
  std::vector<int64_t> strides;
};

using Shape = std::vector<int64_t>;

template <int kOperands>
struct IndexSpace {
  static constexpr int kMaxRank = 12;

  int rank = 0;
  int64_t sizes[kMaxRank];  // innermost first
  int64_t strides[kOperands][kMaxRank];
  void* data[kOperands];

  // Walks in the memory order of the first operand, and merges dimensions that are adjacent in all of them, so that
  // most problems come out with rank 1 or 2.
  IndexSpace(const Shape& shape, const std::array<const Strided*, kOperands>& operands) {
    std::vector<int> order(shape.size());
    std::iota(order.rbegin(), order.rend(), 0);
    const auto is_inner = [&](int a, int b) { return operands[0]->strides[a] < operands[0]->strides[b]; };
    if (!std::is_sorted(order.begin(), order.end(), is_inner)) std::stable_sort(order.begin(), order.end(), is_inner);
    for (int dim : order) {
      if (shape[dim] == 1) continue;
      bool continues = rank > 0;
      for (int i = 0; i < kOperands && continues; ++i) {
        continues = operands[i]->strides[dim] == strides[i][rank - 1] * sizes[rank - 1];
      }
      if (continues) {
        sizes[rank - 1] *= shape[dim];
        continue;
      }
      if (rank == kMaxRank) throw std::length_error("fastops: more than 12 dimensions that cannot be merged");
      for (int i = 0; i < kOperands; ++i) strides[i][rank] = operands[i]->strides[dim];
      sizes[rank++] = shape[dim];
    }
    if (rank == 0) {
      for (int i = 0; i < kOperands; ++i) strides[i][0] = 1;
      sizes[rank++] = 1;
    }
    for (int i = 0; i < kOperands; ++i) data[i] = operands[i]->buffer.data;
  }
};

}  // namespace fastops
