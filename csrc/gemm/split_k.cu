// The second kernel of split-K: adds the splits and runs the epilogue, and adds the shares of the row sums. The
// order of both is fixed.
//
// A thread takes four adjacent outputs, and a warp four row sums. Bound by L2, where the partial results still lie.
#include "common/column_sum.cuh"
#include "common/memory.cuh"
#include "common/reduce.cuh"
#include "common/runtime/launch.cuh"
#include "gemm/kernels.h"
#include "gemm/row_epilogue.cuh"

namespace fastops::gemm {

constexpr int kReduceThreads = 256, kRowSumsPerBlock = 4 * kReduceThreads / kWarpSize;

template <typename A>
FASTOPS_DEVICE void add_row_sums(const Problem& p, const Partials& partials) {
  const int64_t row = int64_t{blockIdx.x} * kRowSumsPerBlock + threadIdx.x / kWarpSize * 4;
  const int lane = threadIdx.x % kWarpSize, count = smaller(p.m - row, 4);
  // As doubles, so that a sum which cancels is still right to its last place.
  Vec<double, 4> total = {};
  for (int64_t share = lane; share < partials.shares; share += kWarpSize) {
    const auto part = load<4>(static_cast<const A*>(partials.row_sums) + share * p.m + row, count);
    total += Vec<double, 4>::from([&](int i) { return part[i]; });
  }
  const auto rounded = Vec<A, 4>::from([&](int i) { return A(reduce_lanes<Sum>(total[i])); });
  if (lane == 0) with_pointer<A>(p.row_sums, [&](auto* out) { store(out + row, rounded, count); });
}

template <typename A, typename Chain>
__global__ void __launch_bounds__(kReduceThreads)
    split_k_reduce_kernel(const __grid_constant__ Problem p, Partials partials, unsigned row_sum_blocks) {
  using Values = Vec<A, 4>;
  const A* partial = static_cast<const A*>(partials.products);
  const int splits = partials.splits;
  const uint64_t vectors = ceil_div(p.n, 4),
                 thread = uint64_t{blockIdx.x - row_sum_blocks} * kReduceThreads + threadIdx.x;
  const int64_t rows = p.matrices() * p.m, row = thread / vectors, col = (thread - row * vectors) * 4;
  ptx::await_previous_kernel();
  if (blockIdx.x < row_sum_blocks) return add_row_sums<A>(p, partials);
  if (row >= rows) return;

  finish_row<A, 4>(p, chain_of<Chain>(p.epilogue), row, col, [&](bool up, int64_t first_col, int count) {
    Values total = {};
    for (int split = 0; split < splits; split += 4) {
      Packed<A, 4> loaded[4];
      FASTOPS_UNROLL
      for (int i = 0; i < 4; ++i) {
        loaded[i] = load_packed<4>(partial + ((up * splits + split + i) * rows + row) * p.n + first_col,
                                   split + i < splits ? count : 0);
      }
      FASTOPS_UNROLL
      for (int i = 0; i < 4; ++i) total += loaded[i].unpack();
    }
    return total;
  });
}

// A thread would wait for memory again and again. The sums replace the first split.
static Partials with_many_splits_added(const Gpu& gpu, const Problem& p, Partials partials) {
  constexpr int kMostSplitsForAThread = 20;
  if (partials.splits <= kMostSplitsForAThread || p.epilogue.chain.is_gated) return partials;
  const Buffer products{const_cast<void*>(partials.products), accumulator_of(p.dtype)};
  const ColumnSum sum{.in = products, .out = products, .rows = partials.splits, .cols = p.matrices() * p.m * p.n};
  p.dtype == DType::f64 ? launch_column_sum<double>(gpu, sum) : launch_column_sum<float>(gpu, sum);
  partials.splits = 1;
  return partials;
}

void launch_split_k_reduce(const Gpu& gpu, const Problem& p, const Partials& given) {
  const Partials partials = with_many_splits_added(gpu, p, given);
  const int64_t row_sum_blocks = partials.shares ? ceil_div(p.m, kRowSumsPerBlock) : 0;
  const int64_t vectors = partials.splits ? p.matrices() * p.m * ceil_div(p.n, 4) : 0;
  const LaunchShape shape{
      .blocks = row_sum_blocks + ceil_div(vectors, kReduceThreads), .threads = kReduceThreads, .starts_early = true};
  with_chain(p.epilogue, [&]<typename Chain>(const Chain&) {
    launch(p.dtype == DType::f64 ? split_k_reduce_kernel<double, Chain> : split_k_reduce_kernel<float, Chain>, gpu,
           shape, p, partials, row_sum_blocks);
  });
}

}  // namespace fastops::gemm
