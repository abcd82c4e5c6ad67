// For each query, the two numbers from which backward rebuilds a row of dS: its lse, and
//   delta = sum(dO * O) - dlse
// A query that is padding, or sees no key, gets an infinite lse, and so zero probabilities.
//
// Eight lanes share a query. Bound by memory: it reads O and dO, and zeroes the sums of dQ or their flags.
#include "attention/attention.h"
#include "common/memory.cuh"
#include "common/reduce.cuh"
#include "common/runtime/launch.cuh"

namespace fastops::attention {

constexpr int kLanesPerQuery = 8, kQueriesPerPass = 32, kPasses = kQueryPadding / kQueriesPerPass;
constexpr int kBlockThreads = kLanesPerQuery * kQueriesPerPass;

template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    prepare_backward_kernel(const __grid_constant__ BackwardParams p, const Tiling tiling, int sum_cols) {
  ptx::await_previous_kernel();
  if (p.next_item && blockIdx.x + threadIdx.x == 0) *p.next_item = 0;
  Tile tile;
  // Last to first, so that what is needed first stays in L2.
  if (!tiling.locate<Side::queries, kQueryPadding>(p.sequences, tiling.items - 1 - blockIdx.x, tile)) return;
  const int row = threadIdx.x / kLanesPerQuery, lane = threadIdx.x % kLanesPerQuery;
  const int rows = tile.mask.queries - tile.first;
  const int64_t padded = p.padded_offset(tile, tile.head) + tile.first;

  if (p.flags) {
    if (threadIdx.x < kQueryPadding * sum_cols / kChunkSize) p.flags[padded * sum_cols / kChunkSize + threadIdx.x] = 0;
  } else if (p.grad_q_sums) {
    for (int i = 4 * threadIdx.x; i < kQueryPadding * sum_cols; i += 4 * kBlockThreads)
      store_aligned(p.grad_q_sums + padded * sum_cols + i, Packed<float, 4>{});
  }

  const T* out = p.out.at<T>(tile.batch, tile.first_query + tile.first + row, tile.head);
  const T* grad_out = p.grad_out.at<T>(tile.batch, tile.first_query + tile.first + row, tile.head);
  float dots[kPasses] = {};
  for (int col = 8 * lane; col < p.out.size; col += 8 * kLanesPerQuery) {
    Packed<T, 8> left[kPasses] = {}, right[kPasses] = {};
    FASTOPS_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      if (row + pass * kQueriesPerPass >= rows) continue;
      left[pass] = load_aligned<8>(out + pass * kQueriesPerPass * p.out.row_stride + col);
      right[pass] = load_aligned<8>(grad_out + pass * kQueriesPerPass * p.grad_out.row_stride + col);
    }
    FASTOPS_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) dots[pass] += (left[pass].unpack() * right[pass].unpack()).sum();
  }

  float delta = 0;
  FASTOPS_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    const float total = reduce_lanes<Sum>(dots[pass], kLanesPerQuery);
    if (lane == pass) delta = total;
  }
  if (lane >= kPasses) return;
  const int query = row + lane * kQueriesPerPass;
  const int64_t place = p.lse_offset(tile, tile.head) + tile.first + query;
  const float lse = query < rows ? static_cast<const float*>(p.lse)[place] : -kInfinity<float>;
  const bool sees_keys = lse != -kInfinity<float>;
  if (p.grad_lse && sees_keys) delta -= static_cast<const float*>(p.grad_lse)[place];
  static_cast<float*>(p.row_lse)[padded + query] = !sees_keys        ? kInfinity<float>
                                                   : p.is_modified() ? lse
                                                                     : lse * float(kLog2e);
  static_cast<float*>(p.row_delta)[padded + query] = delta;
}

void prepare_backward(const Gpu& gpu, const BackwardParams& p) {
  const Tiling tiling(p.sequences, Side::queries, kQueryPadding, p.heads, 4 * gpu.multiprocessors);
  with_half_type(p.dtype, [&]<typename T>(T) {
    launch(prepare_backward_kernel<T>, gpu, {.blocks = tiling.items, .threads = kBlockThreads, .starts_early = true}, p,
           tiling, sm90_head_size(p));
  });
}

}  // namespace fastops::attention
