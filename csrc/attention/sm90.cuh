// What the Hopper attention kernels share: tiles as TMA delivers them, the two kinds of product, the way out for
// results, and the work queue.
#pragma once

#include "attention/results.cuh"
#include "common/pipeline.cuh"

namespace fastops::attention {

// Rows of one head, as panels of 64 columns. Columns past the head size, and rows past the tensor, arrive as zeros.
template <typename T, int kRows, int kCols>
struct Panels {
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;
  SharedTile<T, kRows, kPanelCols> panels[kCols / kPanelCols];

  FASTOPS_DEVICE void load(const TensorMap& map, int batch, int row, int head, ptx::Mbarrier& full) {
    each_index<kCols / kPanelCols>(
        [&](int i) { ptx::tma_load(panels + i, map, {i * kPanelCols, row, head, batch}, full); });
  }

  // As an operand whose products run along the rows, from row 64 * `block` on.
  FASTOPS_DEVICE auto along_rows(int block = 0) const {
    return PanelDescriptor<false, kPanelBytes>(panels[0].elements + block * 64 * kPanelCols);
  }

  // As an operand whose products run down the columns, from column 64 * `block` on.
  FASTOPS_DEVICE auto down_columns(int block = 0) const { return PanelDescriptor<true, kPanelBytes>(panels + block); }
};

// Starts result = left * right, kDepth deep, as one group of wgmmas.
template <typename T, int kDepth, int N, bool kTransposed, int kLeftBytes, int kRightBytes>
FASTOPS_DEVICE void start_product(float (&result)[N], PanelDescriptor<kTransposed, kLeftBytes> left,
                                  PanelDescriptor<kTransposed, kRightBytes> right) {
  ptx::wgmma_begin();
  each_index<kDepth / 16>([&](int k) FASTOPS_INLINE {
    ptx::wgmma<T, 2 * N, kTransposed, kTransposed>(result, left.at(k), right.at(k), k > 0);
  });
  ptx::wgmma_commit();
}

// Starts sums += weights * (the rows of `right` from 16 * `slice` on). The caller begins and commits the group.
template <typename T, int N, int kPairs, int kRightBytes>
FASTOPS_DEVICE void add_weighted_rows(float (&sums)[N], const uint32_t (&weights)[kPairs],
                                      PanelDescriptor<true, kRightBytes> right, int slice = 0) {
  each_index<kPairs / 4>([&](int k) FASTOPS_INLINE {
    ptx::wgmma_from_registers<T, 2 * N, true>(sums, weights + 4 * k, right.at(slice + k));
  });
}

// Waits for all but the last kPending groups, none of which may write `result`.
template <int kPending, int N>
FASTOPS_DEVICE void await_product(float (&result)[N]) {
  ptx::wgmma_await<kPending>();
  ptx::pin(result);
}

// Where a strip begins in a tensor, and how many rows its sequence has from there on.
struct StripPlace {
  int batch, row, head, rows;
};

// Does what store_strip() does, but by TMA, so that the warp does not wait for memory. `staging` is busy until the
// warp's next reclaim_staging().
template <typename T, int N>
FASTOPS_DEVICE void send_strip(StagedStrip<T>* staging, const TensorMap& map, const Heads& tensor, StripPlace at,
                               const float (&values)[N], Vec<float, 2> factors) {
  each_index<N / 8>([&](int part) FASTOPS_INLINE {
    const auto scaled = Vec<float, 8>::from([&](int i) { return values[8 * part + i] * factors[half_of(i)]; });
    ptx::store_matrices(staging[part / 4].address_of_a(0, part % 4 * 16), pack<T>(scaled).words);
  });
  ptx::publish_shared_writes();
  __syncwarp();
  each_index<N / 32>([&](int panel) FASTOPS_INLINE {
    const int col = panel * kPanelCols;
    if (at.rows >= 16) return ptx::tma_store_once(map, {col, at.row, at.head, at.batch}, staging + panel);
    // TMA would not stop at the end of a packed sequence.
    staging[panel].template drain<kWarpSize>(tensor.at<T>(at.batch, at.row, at.head) + col, tensor.row_stride, at.rows,
                                             tensor.size - col);
  });
  ptx::commit_stores();
}

FASTOPS_DEVICE void reclaim_staging() {
  ptx::await_store_reads<0>();
  __syncwarp();
}

// Takes the next tile that no block has yet; false when there is none.
template <Side kSide, int kRows>
FASTOPS_DEVICE bool draw_tile(const Params& p, const Tiling& tiling, Tile& tile) {
  for (uint32_t item; (item = atomicAdd(p.next_item, 1u)) < tiling.items;) {
    if (tiling.locate<kSide, kRows>(p.sequences, item, tile)) return true;
  }
  return false;
}

inline TensorMap map_of(const Gpu& gpu, const Params& p, const Heads& tensor, Side side, int box_rows) {
  const Sequences& s = p.sequences;
  const bool of_keys = side == Side::keys;
  return make_tensor_map(gpu,
                         {.data = tensor.data,
                          .sizes = {tensor.size, of_keys ? s.keys : s.queries, of_keys ? p.kv_heads : p.heads, s.batch},
                          .strides = {tensor.row_stride, tensor.head_stride, tensor.batch_stride},
                          .box_rows = box_rows});
}

template <typename Kernel>
LaunchShape persistent_shape(const Gpu& gpu, const Tiling& tiling) {
  static_assert(sizeof(typename Kernel::Shared) <= 227 * 1024);
  return {.blocks = smaller(int64_t{tiling.items}, gpu.multiprocessors),
          .threads = Kernel::kThreads,
          .shared_bytes = sizeof(typename Kernel::Shared),
          .starts_early = true};
}

}  // namespace fastops::attention
