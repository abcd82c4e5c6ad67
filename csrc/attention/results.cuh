// How a warp's strip of accumulators leaves the tensor-core kernels.
#pragma once

#include "attention/scores.cuh"
#include "common/ptx/atomic.cuh"

namespace fastops::attention {

// A chunk of the sums of dQ lies in the order of a warpgroup's accumulators. A thread's are adjacent in runs as long as
// one atomic add, so a warp's adds are contiguous. This is the place of the run from index i on.
constexpr int kChunkRun = ptx::kAtomicFloats;

FASTOPS_DEVICE int place_in_chunk(int i, int thread = threadIdx.x % 128) { return i * 128 + thread * kChunkRun; }

// Stores the part of values * factors[half] that lies within `rows` and `cols`. The four lanes of a row first swap
// pairs, so that each holds 16 adjacent bytes. That needs no shared memory.
template <typename T, int N>
FASTOPS_DEVICE void store_strip(T* destination, int64_t stride, int rows, int cols, const float (&values)[N],
                                Vec<float, 2> factors) {
  const int lane = threadIdx.x % 4;
  each_index<N / 8>([&](int part) FASTOPS_INLINE {
    const int half = part % 2, first = part / 2 * 16 + 2 * half;
    Packed<T, 8> packed;
    uint32_t (&words)[4] = packed.words;
    each_index<4>([&](int j) {
      words[j] = ptx::narrow_pair<T>(values[first + 4 * j] * factors[half], values[first + 4 * j + 1] * factors[half]);
    });
    each_index<4>([&](int swap) {
      const int distance = 1 + swap / 2, low = swap % 2 * (3 - distance), high = low + distance;
      const bool is_high = lane & distance;
      const uint32_t received = __shfl_xor_sync(kAllLanes, is_high ? words[low] : words[high], distance);
      words[low] = is_high ? received : words[low], words[high] = is_high ? words[high] : received;
    });
    const int row = accumulator_row(first), col = part / 2 * 32 + 8 * lane;
    if (row < rows && col < cols) store_aligned(destination + row * stride + col, packed);
  });
}

// 64 columns of a strip, on their way out in whole cache lines.
template <typename T>
using StagedStrip = SharedTile<T, 16, 64>;

}  // namespace fastops::attention
