// Which tile is next. A scheduler cuts a problem into work items, one tile of one split of k each, and orders them.
//
// It is a kernel argument that derives from Tiling, and runs on the device, so it may read what only the device knows.
// The Hopper kernel asks it for nothing but each_work(), and sizes its grid by items(), which may be an upper bound.
#pragma once

#include "common/divider.h"
#include "gemm/gemm.h"

namespace fastops::gemm {

struct Work {
  int64_t m, n;  // the tile's corner
  int batch[2];
  int k_begin, k_end;  // in stages
  int64_t matrix;      // of the outputs: splits count as further matrices
  int share;           // among the tiles and splits that sum these rows of A
  int column;          // among the tiles of its row

  constexpr int stages() const { return k_end - k_begin; }
};

// How many there are, which is all that a plan asks.
struct Tiling {
  int tile_m, tile_n, cluster;
  uint32_t rows, columns;  // in clusters of tiles
  uint32_t matrices, splits;
  int k_stages;
  // The tiles of one row see the same A, so the first so many of them share the work on its row sums.
  int summing_columns;

  Tiling(const ProblemShape& p, const Plan& plan)
      : tile_m(tile_shape(plan.tile).m),
        // A gated tile spends half its width on each of the two weights.
        tile_n(tile_shape(plan.tile).n / (p.chain.is_gated && !plan.is_split_k ? 2 : 1)),
        cluster(plan.cluster),
        rows(ceil_div(p.m, tile_m * cluster)),
        columns(ceil_div(p.n, tile_n)),
        matrices(p.matrices),
        splits(plan.splits),
        k_stages(ceil_div(p.k, depth_of(plan.tile, p.dtype))),
        summing_columns(plan.tile == TileName::simt || k_stages <= kMostStagesSummedAlone ? 1 : columns) {}

  // One item is the work of a whole cluster.
  constexpr int64_t items() const { return int64_t{rows} * columns * matrices * splits; }

  // If there is more than one, a second kernel adds them up.
  constexpr int64_t row_sum_shares() const { return int64_t{splits} * summing_columns; }

  // A scheduler whose matrices have a bias each declares this again.
  static constexpr const Bias& bias_of(const Problem& p, const Work&) { return p.epilogue.bias; }

  // Up to here, one tile takes less time over the sums than that kernel takes to launch.
  static constexpr int kMostStagesSummedAlone = 8;
};

// Every tile of every matrix and split, in an order that suits L2.
class DenseScheduler : public Tiling {
 public:
  DenseScheduler(const Problem& p, const Plan& plan) : Tiling(p, plan), by_inner_batch_(p.batch[1]) {
    if (items() > INT32_MAX) throw std::length_error("fastops: the product has over 2^31 tiles");
  }

  constexpr Work work(uint32_t item, int rank = 0) const {
    uint32_t matrix = item, band = by_matrix_.split_small(matrix), column = by_band_.split_small(band);
    const uint32_t row = band * kBand + (band < rows / kBand ? by_band_rows_ : by_last_rows_).split_small(column);
    uint32_t split = matrix, outer_batch = by_matrices_.split_small(split);
    const int inner_batch = by_inner_batch_.split_small(outer_batch);
    const int k_begin = split * stages_per_split_ + smaller(split, longer_splits_);
    return {.m = int64_t{row * cluster + rank} * tile_m,
            .n = int64_t{column} * tile_n,
            .batch = {int(outer_batch), inner_batch},
            .k_begin = k_begin,
            .k_end = k_begin + stages_per_split_ + (split < longer_splits_),
            .matrix = matrix,
            .share = int(split * summing_columns + column),
            .column = int(column)};
  }

#if FASTOPS_DEVICE_CODE
  // Calls visit(work) for each of a persistent block's items, of which none may be empty in k. Every thread of a block
  // must see the same ones, and a cluster's blocks those of one column, with the same range of k.
  template <typename Visit>
  FASTOPS_DEVICE void each_work(Visit&& visit) const {
    const int shift = cluster - 1;
    for (uint32_t item = blockIdx.x >> shift; item < count_; item += gridDim.x >> shift)
      visit(work(item, blockIdx.x & shift));
  }
#endif

 private:
  // Items walk down bands of this many clusters' rows, so that one wave covers a near-square patch and shares its
  // operands in L2.
  static constexpr int kBand = 8;

  uint32_t count_ = items();
  Divider by_matrix_{int64_t{rows} * columns}, by_band_{int64_t{kBand} * columns};
  Divider by_band_rows_{kBand}, by_last_rows_{rows % kBand}, by_matrices_{matrices}, by_inner_batch_;
  int stages_per_split_ = k_stages / splits;
  uint32_t longer_splits_ = k_stages % splits;
};

// What every GEMM kernel receives. Here row_sums is [shares][m].
template <typename Scheduler>
struct JobWith {
  Problem p;
  Scheduler scheduler;
  bool has_aligned_rows;  // in the epilogue's inputs and outputs
  // The product neither reads nor writes what the kernel before it writes, and that kernel is one of ours. On Hopper it
  // then takes each multiprocessor as soon as that is free.
  bool is_independent = false;
};

using Job = JobWith<DenseScheduler>;

// The first element of a tile's rows of A, or of its rows of B.
template <typename T>
constexpr const T* tile_start(const Operand& operand, const Work& work, int64_t outer) {
  return static_cast<const T*>(operand.data) + work.batch[0] * operand.batch_strides[0] +
         work.batch[1] * operand.batch_strides[1] + outer * operand.outer_stride;
}

}  // namespace fastops::gemm
