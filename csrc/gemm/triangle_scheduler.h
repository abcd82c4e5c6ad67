// The lower triangle of each matrix, for a product that is known to be symmetric.
#pragma once

#include "gemm/scheduler.h"

namespace fastops::gemm {

// A matrix is cut into squares as high as a cluster's tiles, and those on and below the diagonal are computed whole.
// The tile's width must divide that height, and k is not split.
class TriangleScheduler : public Tiling {
 public:
  TriangleScheduler(const Problem& p, const Plan& plan) : Tiling(p, plan), by_inner_batch_(p.batch[1]) {
    if (items() > INT32_MAX) throw std::length_error("fastops: the product has over 2^31 tiles");
  }

  constexpr int side() const { return tile_m * cluster; }
  constexpr int64_t items() const { return triangle(rows) * (side() / tile_n) * matrices; }

  // Whether an element's mirror image is in no tile, so that the epilogue must store it too.
  constexpr bool is_mirrored(int row, int col) const { return col < (row & -side()); }

  constexpr Work work(uint32_t item, int rank = 0) const {
    const uint32_t in_square = by_square_.split_small(item);
    uint32_t matrix = item, square = by_matrix_.split_small(matrix), row = 0, column = 0;
    // As in DenseScheduler, items walk down bands of rows. A band is a rectangle, and then a small triangle.
    while (square >= kBand * row + triangle(kBand)) square -= kBand * row + triangle(kBand), row += kBand;
    const bool is_last = rows - row < kBand;
    if (const uint32_t rectangle = (is_last ? rows - row : kBand) * row; square < rectangle) {
      row += (is_last ? by_last_rows_ : by_band_rows_).split_small(square);
    } else {
      column = row, square -= rectangle;
      while (square > row - column) square -= ++row - column;
    }
    column = (column + square) * tiles_across_ + in_square;
    uint32_t outer_batch = matrix;
    const int inner_batch = by_inner_batch_.split_small(outer_batch);
    return {.m = int64_t{row * cluster + rank} * tile_m,
            .n = int64_t{column} * tile_n,
            .batch = {int(outer_batch), inner_batch},
            .k_begin = 0,
            .k_end = k_stages,
            .matrix = matrix,
            .share = 0,
            .column = int(column)};
  }

#if FASTOPS_DEVICE_CODE
  template <typename Visit>
  FASTOPS_DEVICE void each_work(Visit&& visit) const {
    const int shift = cluster - 1;
    for (uint32_t item = blockIdx.x >> shift; item < count_; item += gridDim.x >> shift)
      visit(work(item, blockIdx.x & shift));
  }
#endif

 private:
  static constexpr uint32_t kBand = 8;
  static constexpr int64_t triangle(int64_t side) { return side * (side + 1) / 2; }

  uint32_t count_ = items(), tiles_across_ = side() / tile_n;
  Divider by_square_{tiles_across_}, by_matrix_{triangle(rows)};
  Divider by_band_rows_{kBand}, by_last_rows_{rows % kBand}, by_inner_batch_;
};

}  // namespace fastops::gemm
