// How the warps of an mma.sync kernel divide a tile.
//
// Usually each has rows of its own. The registers cannot hold the results for wide heads, so there all warps share one
// strip of rows, and each takes a slice of the columns. They add up their partial scores through shared memory, and
// then all do the same to them.
#pragma once

#include "attention/attention.h"
#include "common/shared_tile.cuh"

namespace fastops::attention {

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize, kBlocksPerMultiprocessor = 2;
static_assert(kWarps * kSliceBytes == kMaxRowBytes);

// Room for every warp's part of a strip of 16 by 16 scores.
struct PartialScores {
  Packed<float, 4> values[kWarps][2][kWarpSize];

  FASTOPS_DEVICE void put(const float (&scores)[8]) {
    each_index<2>([&](int i) {
      store_whole(&values[threadIdx.x / kWarpSize][i][threadIdx.x % kWarpSize],
                  Packed<float, 4>{scores[4 * i], scores[4 * i + 1], scores[4 * i + 2], scores[4 * i + 3]});
    });
  }

  // After a barrier. Every warp adds in the same order, so all agree.
  FASTOPS_DEVICE void sum_into(float (&scores)[8]) const {
    each_index<2>([&](int i) {
      Vec<float, 4> sum = load_whole(&values[0][i][threadIdx.x % kWarpSize]).unpack();
      each_index<kWarps - 1>(
          [&](int warp) { sum += load_whole(&values[warp + 1][i][threadIdx.x % kWarpSize]).unpack(); });
      each_index<4>([&](int j) { scores[4 * i + j] = sum[j]; });
    });
  }
};

template <typename T, int kHead>
struct WarpLayout {
  static constexpr bool kSliced = is_wide(kHead * sizeof(T));
  static constexpr int kDown = kSliced ? 1 : kWarps, kAcross = kWarps / kDown;
  static constexpr int kKeyCols = kHead / kAcross, kValueCols = value_size_for(kHead) / kAcross;  // of a warp

  static FASTOPS_DEVICE int first_row(int rows_of_warp) { return kSliced ? 0 : warp_index() * rows_of_warp; }
  static FASTOPS_DEVICE int first_col() { return kSliced ? threadIdx.x / kWarpSize * kKeyCols : 0; }

  // Whether this warp is the one to write what all that share its rows have.
  static FASTOPS_DEVICE bool leads() { return first_col() == 0; }

  // The tile from the warp's first column on. The swizzle repeats within a slice, so it still holds.
  template <typename Tile>
  static FASTOPS_DEVICE const Tile& slice_of(const Tile& tile) {
    return *reinterpret_cast<const Tile*>(tile.elements + first_col());
  }
};

}  // namespace fastops::attention
