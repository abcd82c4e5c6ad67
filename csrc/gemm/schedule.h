// Cuts a problem into work items, one tile of one split of k each, and puts them in an order that suits L2.
#pragma once

#include "gemm/tiles.h"

namespace fastops::gemm {

struct Work {
  int64_t m, n;  // the tile's corner
  int batch[2];
  int k_begin, k_end;  // in stages
  int64_t matrix;      // of the outputs: splits count as further matrices
  int share;           // among all the tiles and splits that cover these rows
  int column;          // among the tiles of its row
};

struct Schedule {
  // Items walk down bands of this many clusters' rows, so that one wave covers a near-square patch and shares its
  // operands in L2.
  static constexpr uint32_t kBand = 8;

  int tile_m, tile_n, cluster;
  uint32_t rows, columns;  // in clusters of tiles
  uint32_t inner_batch, matrices, splits;
  int k_stages;

  Schedule(const Problem& p, const Plan& plan)
      : tile_m(shape_of(plan.tile).m),
        // A gated tile spends half its width on each of the two weights.
        tile_n(shape_of(plan.tile).n / (p.epilogue.fusion == Fusion::gate && !plan.deferred ? 2 : 1)),
        cluster(plan.cluster),
        rows(ceil_div(p.m, tile_m * cluster)),
        columns(ceil_div(p.n, tile_n)),
        inner_batch(p.batch[1]),
        matrices(p.matrices()),
        splits(plan.splits),
        k_stages(ceil_div(p.k, depth_of(plan.tile, p.dtype))) {}

  // One item is the work of a whole cluster.
  constexpr int64_t items() const { return int64_t{rows} * columns * matrices * splits; }

  constexpr Work work(uint32_t item, int rank = 0) const {
    const uint32_t matrix = item / (rows * columns), in_matrix = item % (rows * columns);
    const uint32_t band_start = in_matrix / (kBand * columns) * kBand, in_band = in_matrix - band_start * columns;
    const uint32_t band_rows = smaller(rows - band_start, kBand);
    const int row = band_start + in_band % band_rows, column = in_band / band_rows;
    const int split = matrix / matrices, batch = matrix % matrices;
    const int even = k_stages / splits, extra = k_stages % splits;
    const int k_begin = split * even + smaller(split, extra);
    return {.m = int64_t{row * cluster + rank} * tile_m,
            .n = int64_t{column} * tile_n,
            .batch = {static_cast<int>(batch / inner_batch), static_cast<int>(batch % inner_batch)},
            .k_begin = k_begin,
            .k_end = k_begin + even + (split < extra),
            .matrix = matrix,
            .share = static_cast<int>(split * columns + column),
            .column = column};
  }
};

// What every GEMM kernel receives. Here row_sums is the workspace for partial sums.
struct Job {
  Problem p;
  Schedule schedule;
  bool has_aligned_rows;  // in the epilogue's inputs and outputs
};

// The first element of a tile's rows of A, or of its rows of B.
template <typename T>
constexpr const T* tile_start(const Operand& operand, const Work& work, int64_t outer) {
  return static_cast<const T*>(operand.data) + work.batch[0] * operand.batch_strides[0] +
         work.batch[1] * operand.batch_strides[1] + outer * operand.outer_stride;
}

}  // namespace fastops::gemm
