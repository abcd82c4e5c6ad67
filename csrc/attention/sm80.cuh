// What the mma.sync attention kernels share: their instantiations, their tile, and the two kinds of matrix product.
#pragma once

#include "attention/float_products.cuh"
#include "attention/results.cuh"
#include "attention/sm80_warps.cuh"
#include "common/runtime/launch.cuh"

namespace fastops::attention {

// Calls visit(Constant<the head size, padded to a power of two>{}).
template <int kSmallest, int kLargest, typename Visit>
void with_padded_head_size(const Params& p, Visit&& visit) {
  if constexpr (kSmallest < kLargest) {
    if (p.head_size() > kSmallest) return with_padded_head_size<2 * kSmallest, kLargest>(p, visit);
  }
  visit(Constant<kSmallest>{});
}

// The same, among the sizes that a unit has.
template <typename T, bool kModified, typename Visit>
void with_head_size(const Params& p, Visit&& visit) {
  if constexpr (is_half<T>) {
    if (has_narrow_values(p)) return visit(Constant<192>{});
  }
  constexpr int kWidest = kMaxRowBytes / sizeof(T);
  with_padded_head_size<32, (kModified ? kWidest : kWidest / 2)>(p, visit);
}

// The same rows of Q and dO, or of K and V.
template <typename T, int kRowCount, int kHead>
struct TilePair {
  static constexpr int kRows = kRowCount;
  SharedTile<T, kRows, next_power_of_two(kHead)> qk;
  SharedTile<T, kRows, value_size_for(kHead)> vo;
};

// Finds the block's tile. In shared memory, it takes no registers.
template <Side kSide, int kRows>
FASTOPS_DEVICE bool find_tile(const Params& p, const Tiling& tiling, uint32_t item, Tile& tile) {
  Tile mine;
  const bool exists = tiling.locate<kSide, kRows>(p.sequences, item, mine);
  if (threadIdx.x == 0) tile = mine;
  __syncthreads();
  return exists;
}

template <typename Shared, typename Kernel, typename KernelParams>
void launch_over_tiles(Kernel* kernel, const Gpu& gpu, const KernelParams& p, Side side, int rows,
                       int blocks_per_tile = 1) {
  static_assert(sizeof(Shared) <= 99 * 1024);
  const Tiling tiling(p.sequences, side, rows, side == Side::keys ? p.kv_heads : p.heads,
                      kBlocksPerMultiprocessor * gpu.multiprocessors);
  launch(kernel, gpu,
         {.blocks = int64_t{tiling.items} * blocks_per_tile, .threads = kThreads, .shared_bytes = sizeof(Shared)}, p,
         tiling);
}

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

  // this += (rows of `left` from `row` on) * right^T, over their first kDepth columns. kSwapped says that `left` is K.
  template <int kDepth, bool kSwapped = false, typename T, int kLeftRows, int kPitch>
  FASTOPS_DEVICE void add_dots(const SharedTile<T, kLeftRows, kPitch>& left, int row,
                               const SharedTile<T, kCols, kPitch>& right) {
    if constexpr (is_half<T>) {
      FASTOPS_UNROLL
      for (int k = 0; k < kDepth; k += 16) {
        uint32_t a[kStrips][4];
        FASTOPS_UNROLL
        for (int s = 0; s < kStrips; ++s) left.load_a(a[s], row + 16 * s, k);
        add_slice<T>(a, [&](uint32_t (&b)[4], int n) { right.load_b(b, n, k); });
      }
    } else {
      // The blocks do not depend on each other, so ptxas would start more of them than the registers hold.
#pragma unroll 1
      for (int k = 0; k < kDepth; k += 16) add_float_slice<kSwapped>(FloatBlock<T>::load(left, row, k), right, k);
    }
  }

  // The same, from rows that are already in registers, as fragments of 32 bytes.
  template <typename T, int kFragments, int kPitch>
  FASTOPS_DEVICE void add_dots(const uint32_t (&left)[kFragments][kStrips][4],
                               const SharedTile<T, kCols, kPitch>& right) {
    each_index<kFragments * 2 / sizeof(T)>([&](int k) FASTOPS_INLINE {
      if constexpr (is_half<T>)
        add_slice<T>(left[k], [&](uint32_t (&b)[4], int n) { right.load_b(b, n, 16 * k); });
      else
        add_float_slice<false>(FloatBlock<T>::from([&](int j, int r) { return left[2 * k + j][0][r]; }), right, 16 * k);
    });
  }

  // this += weights * right. Accumulators, once rounded, are already laid out as the A operand. kWhole is as in
  // FloatBlock.
  template <bool kWhole = false, typename T, int kDepth, int kPitch>
  FASTOPS_DEVICE void add_weighted_rows(const Strips<kStrips, kDepth>& weights,
                                        const SharedTile<T, kDepth, kPitch>& right) {
    FASTOPS_UNROLL
    for (int k = 0; k < kDepth; k += 16) {
      if constexpr (is_half<T>) {
        uint32_t a[kStrips][4];
        FASTOPS_UNROLL
        for (int i = 0; i < 4 * kStrips; ++i) {
          const float* pair = weights.values[i / 4] + k / 2 + i % 4 * 2;
          a[i / 4][i % 4] = ptx::narrow_pair<T>(pair[0], pair[1]);
        }
        add_slice<T>(a, [&](uint32_t (&b)[4], int n) { right.template load_b<true>(b, n, k); });
      } else {
        add_float_rows<kWhole>(values[0], weights.values[0] + k / 2, right, k);
      }
    }
  }

  // For sums of weighted rows. The warp's part begins at `first` and `col` in the tensor, and `rows` counts those from
  // there on that exist.
  template <typename T, typename Factors>
  FASTOPS_DEVICE void write(const Heads& tensor, const Tile& tile, int first, int col, int rows,
                            Factors&& factors_of_strip) const {
    each_index<kStrips>([&](int s) FASTOPS_INLINE {
      auto* place = tensor.at<Stored<T>>(tile.batch, first + 16 * s, tile.head) + col;
      if constexpr (is_half<T>)
        store_strip(place, tensor.row_stride, rows - 16 * s, tensor.size - col, values[s], factors_of_strip(s));
      else
        store_float_rows(place, tensor.row_stride, rows - 16 * s, tensor.size - col, values[s], factors_of_strip(s));
    });
  }

  // this += left * (16 columns of `right` from `k` on)^T
  template <bool kSwapped, typename T, int kPitch>
  FASTOPS_DEVICE void add_float_slice(const FloatBlock<T>& left, const SharedTile<T, kCols, kPitch>& right, int k) {
    static_assert(kStrips == 1);
    each_index<kCols / 16>([&](int n) FASTOPS_INLINE {
      left.template add_dots_to<kSwapped>(values[0] + 8 * n, FloatBlock<T>::load(right, 16 * n, k));
    });
  }

  // this += a * b, 16 deep. load_b(b, n) gives 16 columns from n on.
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

// These start loading one head's rows of a sequence, from `row` on. Rows past its end become zeros.
template <typename T, int kRows, int kCols>
FASTOPS_DEVICE void fetch_queries(SharedTile<T, kRows, kCols>& into, const Heads& tensor, const Sequence& s, int head,
                                  int row) {
  into.template fill_async<kThreads>(tensor.at<T>(s.batch, s.first_query + row, head), tensor.row_stride,
                                     s.mask.queries - row, tensor.size);
}

template <int kLoaders = kThreads, typename T, int kRows, int kCols>
FASTOPS_DEVICE void fetch_keys(SharedTile<T, kRows, kCols>& into, const Heads& tensor, const Sequence& s, int head,
                               int row) {
  into.template fill_async<kLoaders>(tensor.at<T>(s.batch, s.first_key + row, head), tensor.row_stride,
                                     s.mask.keys - row, tensor.size);
}

// Double-buffers the blocks of K and V that a tile of queries sees, and calls visit(key, pair) for each that the warp's
// own queries see. Copies that the caller has started complete with the first block.
template <int kQueries, typename T, int kKeys, int kHead, typename Visit>
FASTOPS_DEVICE void stream_keys(TilePair<T, kKeys, kHead> (&buffers)[2], const Params& p, const Tile& tile,
                                int warp_first, Visit&& visit) {
  const Mask& mask = tile.mask;
  const int end = mask.key_end(tile.first, kQueries), kv_head = tile.head / p.group;
  const auto fetch = [&](int buffer, int key) FASTOPS_INLINE {
    if (key = mask.next_block(key, kKeys, end); key < end) {
      fetch_keys(buffers[buffer].qk, p.k, tile, kv_head, key);
      fetch_keys(buffers[buffer].vo, p.v, tile, kv_head, key);
    }
    ptx::commit_copies();
    return key;
  };
  for (int next = fetch(0, mask.key_begin(tile.first) / 16 * 16), buffer = 0; next < end; buffer ^= 1) {
    const int key = next;
    ptx::await_copies<0>();
    __syncthreads();
    next = fetch(buffer ^ 1, key + kKeys);
    if (!mask.band_misses(warp_first, kQueries / WarpLayout<T, kHead>::kDown, key, kKeys)) visit(key, buffers[buffer]);
  }
  ptx::await_copies<0>();
}

}  // namespace fastops::attention
