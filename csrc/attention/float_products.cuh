// Products of floats on mma.sync, in blocks of 16 by 16 by 16.
//
// Tensor cores take only TF32. For float32's accuracy each operand is split into a high and a low TF32 part, and three
// products are summed: all but low * low. Tensor cores also truncate every sum, which would build up along a row. So a
// block starts from zero, small terms first, and an ordinary addition brings it into the total (Ootomo and Yokota,
// 2022).
#pragma once

#include "attention/attention.h"
#include "common/shared_tile.cuh"

namespace fastops::attention {

// Two fragments of 16 rows by 8 of depth, in the order of an A operand. T is float or Tf32.
template <typename T>
struct FloatBlock {
  static constexpr bool kSplits = std::is_same_v<T, float>;
  uint32_t high[2][4], low[2][4];

  // word(fragment, register) gives a float's bits.
  template <typename Word>
  static FASTOPS_DEVICE FloatBlock from(Word&& word) {
    FloatBlock block;
    each_index<8>([&](int i) {
      // Integer rounding is shorter before Hopper. It can lose a NaN, but the low part then keeps it.
      const uint32_t whole = word(i / 4, i % 4),
                     high = kSplits ? (whole + 0x1000) & ~0x1fffu : ptx::round_to_tf32(whole);
      block.high[i / 4][i % 4] = high;
      block.low[i / 4][i % 4] = __float_as_uint(__uint_as_float(whole) - __uint_as_float(high));
    });
    return block;
  }

  template <typename Tile>
  static FASTOPS_DEVICE FloatBlock load(const Tile& tile, int row, int col) {
    uint32_t words[2][4];
    each_index<2>([&](int k) { ptx::load_matrices<false>(words[k], tile.address_of_a(row, col + 8 * k)); });
    return from([&](int k, int r) { return words[k][r]; });
  }

  // sums[8] += this * other^T. If kSwapped, it rounds as (other * this^T)^T does. kWhole adds low * low, for a sum
  // that one term may dominate, which PyTorch would round only once.
  template <bool kSwapped = false, bool kWhole = false>
  FASTOPS_DEVICE void add_dots_to(float* sums, const FloatBlock& other) const {
    const auto multiply = [](float* d, const uint32_t (&a)[2][4], const uint32_t (&b)[2][4]) {
      each_index<4>([&](int i) { ptx::mma<float>(d + i % 2 * 4, a[i / 2], b[i / 2][i % 2], b[i / 2][i % 2 + 2]); });
    };
    if constexpr (kSplits) {
      float block[8] = {};
      if constexpr (kWhole) multiply(block, low, other.low);
      multiply(block, kSwapped ? high : low, kSwapped ? other.low : other.high);
      multiply(block, kSwapped ? low : high, kSwapped ? other.high : other.low);
      multiply(block, high, other.high);
      each_index<8>([&](int i) { sums[i] += block[i]; });
    } else {
      multiply(sums, high, other.high);
    }
  }
};

// ldmatrix cannot transpose floats, so in a sum of weighted rows each lane loads four adjacent columns, one for each of
// four mmas. Of each 32 columns, these are the four that place n of the mmas stands for. The order avoids bank
// conflicts.
constexpr int columns_at(int n) { return 4 * (n & 4 | (n & 1) << 1 | n >> 1 & 1); }

// sums += weights * (the 16 rows of `tile` from `row` on). A lane's weights are for rows 2t and 2t + 1 of each eight,
// where an A operand has t and t + 4. Taking the rows in that order spares the shuffles.
template <bool kWhole, int N, typename T, int kRows, int kPitch>
FASTOPS_DEVICE void add_float_rows(float (&sums)[N], const float* weights, const SharedTile<T, kRows, kPitch>& tile,
                                   int row) {
  const auto left =
      FloatBlock<T>::from([&](int k, int r) { return __float_as_uint(weights[4 * k + r % 2 * 2 + r / 2]); });
  each_index<N / 16>([&](int group) FASTOPS_INLINE {
    Packed<uint32_t, 4> rows[2][2];
    each_index<4>([&](int i) {
      const T* first = tile.at(accumulator_col(i % 2), columns_at(accumulator_row(0)));
      rows[i / 2][i % 2] =
          load_aligned<4>(reinterpret_cast<const uint32_t*>(first + (row + i / 2 * 8) * kPitch + 32 * group));
    });
    each_index<2>([&](int pair) FASTOPS_INLINE {
      left.template add_dots_to<false, kWhole>(sums + 16 * group + 8 * pair, FloatBlock<T>::from([&](int k, int r) {
                                                 return rows[k][r / 2].words[2 * pair + r % 2];
                                               }));
    });
  });
}

// What store_strip() does, for the sums of add_float_rows().
template <int N>
FASTOPS_DEVICE void store_float_rows(float* destination, int64_t stride, int rows, int cols, const float (&sums)[N],
                                     Vec<float, 2> factors) {
  each_index<N / 4>([&](int part) FASTOPS_INLINE {
    const int first = part / 4 * 16 + part % 4, row = accumulator_row(first);
    const int col = part / 4 * 32 + columns_at(accumulator_col(first % 2));
    const auto values = Vec<float, 4>::from([&](int j) { return sums[first + 4 * j] * factors[first / 2 % 2]; });
    if (row < rows && col < cols) store_aligned(destination + row * stride + col, pack<float>(values));
  });
}

}  // namespace fastops::attention
