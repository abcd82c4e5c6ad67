// A bias that many heads or samples share, copied into the order in which the Hopper kernels hold their scores.
//
// Each block of 16 by 16 is floats, as a warp's accumulators, so that a thread reads its eight in two whole, coalesced
// loads. Dtypes, strides and ragged ends are dealt with once, in the copy. Backward holds the scores transposed, so its
// blocks are too. The gradient is summed in the same order, by vector atomics.
#pragma once

#include "attention/sequences.h"

namespace fastops::attention {

struct TiledBias {
  static constexpr int kBlockSize = 16 * 16;
  static constexpr int kForwardKeys = 64;  // Forward reads this many from any block on.

  float *values, *grads;
  // For samples, heads, blocks of queries and blocks of keys. Where the bias is broadcast they are 1 and 0.
  int counts[4], strides[4];

  constexpr int size() const { return counts[0] * counts[1] * counts[2] * counts[3] * kBlockSize; }

  // `query` and `key` are multiples of 16.
  constexpr int offset(int batch, int head, unsigned query, unsigned key) const {
    return batch * strides[0] + head * strides[1] + query / 16 * strides[2] + key / 16 * strides[3];
  }

  // For a tensor with these strides. Returns whether the copy is small, and is read often enough to repay it.
  constexpr bool lay_out(const Sequences& s, int heads, const int64_t (&dense_strides)[4]) {
    constexpr int64_t kMostFloats = 1 << 25;
    const int keys = larger(round_up(s.keys, kQueryPadding), s.keys / 16 * 16 + kForwardKeys);
    const int whole[] = {s.batch, heads, round_up(s.queries, kQueryPadding) / 16, keys / 16};
    int64_t floats = kBlockSize;
    for (int dim = 3; dim >= 0; --dim) {
      counts[dim] = dense_strides[dim] ? whole[dim] : 1, strides[dim] = dense_strides[dim] ? floats : 0;
      if ((floats *= counts[dim]) > kMostFloats) return false;
    }
    return 2 * floats <= double(s.batch) * heads * s.queries * s.keys;
  }
};

}  // namespace fastops::attention
