// For each query, the two numbers from which backward rebuilds a row of dS: its lse, and
//   delta = sum(dO * O) - dlse
// A query that is padding, or sees no key, gets an infinite lse, and so zero probabilities. If any of a
// block's queries has a distant lse, all of theirs are split.
//
// Eight lanes share a query. Bound by memory: it reads O and dO, and zeroes the sums of dQ or their flags.
#include "attention/split_lse.cuh"
#include "common/ptx/sm90.cuh"
#include "common/runtime/launch.cuh"

namespace fastops::attention {

constexpr int kLanesPerQuery = 8, kQueriesPerPass = 32, kPasses = kQueryPadding / kQueriesPerPass;
constexpr int kBlockThreads = kLanesPerQuery * kQueriesPerPass;

// dO as dO V^T takes it, so that delta cancels what it should.
template <typename T, int N>
FASTOPS_DEVICE Vec<float, N> as_operand(Vec<float, N> values) {
  if constexpr (ptx::kHasSm80 && std::is_same_v<T, Tf32>)
    values = values.map([](float value) { return __uint_as_float(ptx::round_to_tf32(__float_as_uint(value))); });
  return values;
}

// A warp takes 16 queries, and seeks their peaks only if one of them needs it.
template <typename T>
FASTOPS_DEVICE void split_block(const BackwardParams& p, const Tiling& tiling, uint32_t item) {
  if constexpr (ptx::kHasSm80) {
    __shared__ Tile tile;  // Here it takes no registers.
    if (threadIdx.x == 0) tiling.locate<Side::queries, kQueryPadding>(p.sequences, item, tile);
    __syncthreads();
    const int first = tile.first + 16 * warp_index(), query = first + threadIdx.x % kWarpSize;
    const bool is_mine = query < smaller(first + 16, tile.mask.queries);
    const float lse = is_mine ? static_cast<const float*>(p.lse)[p.lse_offset(tile, tile.head) + query] : 0;
    if (__any_sync(kAllLanes, is_distant<T>(lse))) return find_split_lse<T>(p, tile, first);
    if (!is_mine) return;
    static_cast<SplitLse<float>*>(p.split_lse)[p.padded_offset(tile, tile.head) + query] = {
        0, lse == -kInfinity<float> ? kInfinity<float> : lse / (p.is_modified() ? 1 : p.factors.scale)};
  }
}

// As many as leave the registers that it needs.
template <typename T>
constexpr int kResidentBlocks = is_half<T> ? (ptx::kHasSm90 ? 4 : 3) : 2;

template <typename T>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<T>)
    prepare_backward_kernel(const __grid_constant__ BackwardParams p, const Tiling tiling, int sum_cols) {
  ptx::await_previous_kernel();
  if (p.next_item && blockIdx.x + threadIdx.x == 0) *p.next_item = 0;
  Tile tile;
  // Last to first, so that what is needed first stays in L2.
  const uint32_t item = tiling.items - 1 - blockIdx.x;
  if (!tiling.locate<Side::queries, kQueryPadding>(p.sequences, item, tile)) return;
  const int row = threadIdx.x / kLanesPerQuery, lane = threadIdx.x % kLanesPerQuery;
  const int rows = tile.mask.queries - tile.first;
  const int64_t padded = p.padded_offset(tile, tile.head) + tile.first;

  if (p.flags) {
    if (threadIdx.x < kQueryPadding * sum_cols / kChunkSize) p.flags[padded * sum_cols / kChunkSize + threadIdx.x] = 0;
  } else if (p.grad_q_sums) {
    for (int i = 4 * threadIdx.x; i < kQueryPadding * sum_cols; i += 4 * kBlockThreads)
      store_aligned(p.grad_q_sums + padded * sum_cols + i, Packed<float, 4>{});
  }

  // The first lanes of a row each finish one of its passes.
  const int query = row + lane * kQueriesPerPass;
  const int64_t place = p.lse_offset(tile, tile.head) + tile.first + query;
  const float lse = lane < kPasses && query < rows ? static_cast<const float*>(p.lse)[place] : -kInfinity<float>;

  using Element = Stored<T>;
  constexpr int kWidth = kVectorWidth<Element>;
  const Element* out = p.out.at<Element>(tile.batch, tile.first_query + tile.first + row, tile.head);
  const Element* grad_out = p.grad_out.at<Element>(tile.batch, tile.first_query + tile.first + row, tile.head);
  float dots[kPasses] = {};
  for (int col = kWidth * lane; col < p.out.size; col += kWidth * kLanesPerQuery) {
    Packed<Element, kWidth> left[kPasses] = {}, right[kPasses] = {};
    FASTOPS_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      if (row + pass * kQueriesPerPass >= rows) continue;
      left[pass] = load_aligned<kWidth>(out + pass * kQueriesPerPass * p.out.row_stride + col);
      right[pass] = load_aligned<kWidth>(grad_out + pass * kQueriesPerPass * p.grad_out.row_stride + col);
    }
    FASTOPS_UNROLL
    for (int pass = 0; pass < kPasses; ++pass)
      dots[pass] += (left[pass].unpack() * as_operand<T>(right[pass].unpack())).sum();
  }

  float delta = 0;
  FASTOPS_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    const float total = reduce_lanes<Sum>(dots[pass], kLanesPerQuery);
    if (lane == pass) delta = total;
  }
  const bool sees_keys = lse != -kInfinity<float>, splits = __syncthreads_or(is_distant<T>(lse));
  if (p.grad_lse && sees_keys) delta -= static_cast<const float*>(p.grad_lse)[place];
  if (lane < kPasses && (query & -p.sequences.padding) < rows) {
    // Adding zero leaves no negative zero.
    const float whole = sees_keys ? lse * (p.is_modified() ? 1 : float(kLog2e)) + 0.f : kInfinity<float>;
    static_cast<float*>(p.row_lse)[padded + query] = splits ? __uint_as_float(kLseIsSplit) : whole;
    static_cast<float*>(p.row_delta)[padded + query] = delta;
  }
  if (splits) split_block<T>(p, tiling, item);
}

void prepare_backward(const Gpu& gpu, const BackwardParams& p) {
  const Tiling tiling(p.sequences, Side::queries, kQueryPadding, p.heads, 4 * gpu.multiprocessors);
  with_operand_type(p, [&]<typename T>(T) {
    launch(prepare_backward_kernel<T>, gpu, {.blocks = tiling.items, .threads = kBlockThreads, .starts_early = true}, p,
           tiling, sm90_head_size(p));
  });
}

}  // namespace fastops::attention
