// dQ += dS K, for a block whose warps hold dS transposed, each for keys of its own.
#pragma once

#include "attention/sm80.cuh"

namespace fastops::attention {

// Blocks of 16 by 16, each as four matrices in the order in which ldmatrix turns them into an A operand. Lanes write
// adjacent words and read adjacent rows, so no swizzle is needed.
template <typename T, int kKeys, int kQueries>
struct alignas(16) ScoreGradients {
  uint32_t words[kKeys / 16][kQueries / 16][4][kWarpSize];

  template <int kStrips>
  FASTOPS_DEVICE void put(const Strips<kStrips, kQueries>& grads, int first_key) {
    each_index<kStrips * kQueries / 4>([&](int pair) {
      const int s = pair / (kQueries / 4), i = pair % (kQueries / 4) * 2;
      words[first_key / 16 + s][i / 8][2 * half_of(i) + i / 4 % 2][threadIdx.x % kWarpSize] =
          ptx::narrow_pair<T>(grads.values[s][i], grads.values[s][i + 1]);
    });
  }

  // The warps divide the columns, and at head size 32 also the queries.
  template <int kHead, int kPitch>
  FASTOPS_DEVICE void add_to_sums(float* sums, int64_t padded_query, const SharedTile<T, kKeys, kPitch>& k) const {
    constexpr int kAcross = smaller(kWarps, kHead / 16), kCols = kHead / kAcross,
                  kStrips = kQueries / 16 * kAcross / kWarps;
    const int lane = threadIdx.x % kWarpSize, col = warp_index() % kAcross * kCols,
              strip = warp_index() / kAcross * kStrips;
    Strips<kStrips, kCols> grad_q;
    each_index<kKeys / 16>([&](int block) FASTOPS_INLINE {
      uint32_t a[kStrips][4];
      each_index<kStrips>(
          [&](int s) { ptx::load_matrices<true>(a[s], ptx::shared_address(words[block][strip + s]) + 16 * lane); });
      grad_q.template add_slice<T>(a,
                                   [&](uint32_t (&b)[4], int n) { k.template load_b<true>(b, col + n, 16 * block); });
    });
    float* chunk = sums + (padded_query / 64 * ceil_div(kHead, 64) + col / 64) * kChunkSize;
    chunk += place_in_chunk(col % 64 / 2, (padded_query % 64 / 16 + strip) * kWarpSize + lane);
    grad_q.each([&](int s, int i) {
      if (i % kChunkRun == 0) ptx::add_floats(chunk + place_in_chunk(i, s * kWarpSize), grad_q.values[s] + i);
    });
  }
};

}  // namespace fastops::attention
