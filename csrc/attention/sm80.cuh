// What the mma.sync attention kernels share: the order of blocks, and the two kinds of matrix product.
#pragma once

#include "attention/attention.h"
#include "common/reduce.cuh"
#include "common/runtime/launch.cuh"
#include "common/shared_tile.cuh"

namespace fastops::attention {

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;

// Calls visit(T{}, Constant<padded head size>{}).
template <typename Visit>
void with_instantiation(const Params& p, Visit&& visit) {
  with_half_type(p.dtype, [&](auto type) {
    if (p.head_size <= 32) return visit(type, Constant<32>{});
    p.head_size <= 64 ? visit(type, Constant<64>{}) : visit(type, Constant<128>{});
  });
}

// Causal tiles differ in length, so the longest (rank 0) go first; but only within a section of heads, whose operands
// then stay in L2.
struct BlockPlace {
  int batch, head, rank;

  FASTOPS_DEVICE BlockPlace(uint32_t heads, uint32_t tiles) {
    constexpr uint32_t kSection = 32;
    const uint32_t start = blockIdx.x / (kSection * tiles) * kSection, within = blockIdx.x - start * tiles;
    const uint32_t size = smaller(gridDim.x / tiles - start, kSection), flat = start + within % size;
    batch = flat / heads, head = flat % heads, rank = within / size;
  }
};

// A warp's part of a matrix, as accumulators: strips of 16 rows.
template <int kStrips, int kCols>
struct Strips {
  static constexpr int kValues = kCols / 2;
  float values[kStrips][kValues] = {};

  // Calls visit(strip, index); accumulator_row() and accumulator_col() place the index.
  template <typename Visit>
  static FASTOPS_DEVICE void each(Visit&& visit) {
    FASTOPS_UNROLL
    for (int s = 0; s < kStrips; ++s) {
      FASTOPS_UNROLL
      for (int i = 0; i < kValues; ++i) visit(s, i);
    }
  }

  // this += (rows of `left` from `row` on) * right^T
  template <typename T, int kLeftRows, int kDepth>
  FASTOPS_DEVICE void add_dots(const SharedTile<T, kLeftRows, kDepth>& left, int row, const SharedTile<T, kCols, kDepth>& right) {
    FASTOPS_UNROLL
    for (int k = 0; k < kDepth; k += 16) {
      uint32_t a[kStrips][4];
      FASTOPS_UNROLL
      for (int s = 0; s < kStrips; ++s) left.load_a(a[s], row + 16 * s, k);
      add_slice<T>(a, [&](uint32_t (&b)[4], int n) { right.load_b(b, n, k); });
    }
  }

  // this += weights * right. Accumulators, once rounded, are already laid out as the A operand.
  template <typename T, int kDepth>
  FASTOPS_DEVICE void add_weighted_rows(const Strips<kStrips, kDepth>& weights, const SharedTile<T, kDepth, kCols>& right) {
    FASTOPS_UNROLL
    for (int k = 0; k < kDepth; k += 16) {
      uint32_t a[kStrips][4];
      FASTOPS_UNROLL
      for (int i = 0; i < 4 * kStrips; ++i) {
        const float* pair = weights.values[i / 4] + k / 2 + i % 4 * 2;
        a[i / 4][i % 4] = ptx::narrow_pair<T>(pair[0], pair[1]);
      }
      add_slice<T>(a, [&](uint32_t (&b)[4], int n) { right.template load_b<true>(b, n, k); });
    }
  }

  // Writes the rows that exist through this warp's own rows of `staging`, for whole-line stores.
  template <typename T, int kRows>
  FASTOPS_DEVICE void write(SharedTile<T, kRows, kCols>& staging, T* destination, int64_t stride, int rows, int cols) const {
    auto& mine = reinterpret_cast<SharedTile<T, 16 * kStrips, kCols>*>(&staging)[threadIdx.x / kWarpSize];
    __syncwarp();
    each([&](int s, int i) {
      if (i % 2) return;
      store_aligned(mine.at_accumulator(i, 16 * s), pack<T>(Vec<float, 2>{values[s][i], values[s][i + 1]}));
    });
    __syncwarp();
    mine.template drain<kWarpSize>(destination, stride, rows, cols);
  }

 private:
  template <typename T, typename LoadB>
  FASTOPS_DEVICE void add_slice(const uint32_t (&a)[kStrips][4], LoadB&& load_b) {
    FASTOPS_UNROLL
    for (int n = 0; n < kCols; n += 16) {
      uint32_t b[4];
      load_b(b, n);
      FASTOPS_UNROLL
      for (int s = 0; s < kStrips; ++s) {
        ptx::mma<T>(values[s] + n / 2, a[s], b[0], b[1]);
        ptx::mma<T>(values[s] + n / 2 + 4, a[s], b[2], b[3]);
      }
    }
  }
};

// Which of a thread's two rows in a strip a value belongs to.
constexpr int half_of(int index) { return index / 2 % 2; }

// Starts loading one head's rows from `row` on, of a tensor with `length` rows.
template <typename T, int kRows, int kCols>
FASTOPS_DEVICE void fetch(SharedTile<T, kRows, kCols>& tile, const Params& p, const Heads& tensor, int batch, int head, int row, int length) {
  tile.template fill_async<kThreads>(tensor.at<T>(batch, row, head), tensor.row_stride, length - row, p.head_size);
}

}  // namespace fastops::attention
