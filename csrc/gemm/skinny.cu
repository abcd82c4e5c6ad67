// Products of at most 16 rows, as in decoding, with k contiguous in both operands.
//
// A block owns a 16x16 tile and its warps share out k, so it seldom needs a second kernel to add splits. Operands go
// from global memory straight into mma.sync: the order of k does not matter, so a lane may take any 16 bytes, provided
// that it takes the same from A and from B. Bound by memory: the bytes of B.
#include "common/runtime/launch.cuh"
#include "common/shared_tile.cuh"
#include "gemm/kernels.h"
#include "gemm/row_epilogue.cuh"

namespace fastops::gemm {

constexpr int kSide = tile_shape(TileName::skinny).m, kThreads = kSide * kSide, kWarps = kThreads / kWarpSize;
constexpr int kPieceDepth = 32, kPiecesInFlight = 4, kWarpDepth = kPiecesInFlight * kPieceDepth;

// A tile has two groups of 8 columns. They lie side by side, unless the epilogue pairs each column with another.
struct ColumnGroups {
  int64_t first, second;

  FASTOPS_DEVICE ColumnGroups(const Epilogue& e, int64_t col) : first(col), second(e.chain.is_gated ? col : col + 8) {
    if (!e.has<Chain<Rope>>()) return;
    const Rope& rope = chain_of<Chain<Rope>>(e);
    if (rope.interleaved || !rope.rotates(col)) return;
    first = col - int(col) % rope.head_size / 2;
    second = first + rope.pairs;
  }
};

// The row that a lane reads among the 8 from `first` on. Rows past the end repeat the last.
template <typename T>
FASTOPS_DEVICE const T* row_of_lane(const Operand& operand, const Work& work, int64_t first, int64_t extent) {
  return tile_start<T>(operand, work, smaller(first + accumulator_row(0), extent - 1));
}

template <typename T>
struct LaneRows {
  const T* rows[2];

  FASTOPS_DEVICE void fetch(Packed<T, 8> (&pieces)[kPiecesInFlight][2], int64_t k, int64_t end) const {
    FASTOPS_UNROLL
    for (int i = 0; i < 2 * kPiecesInFlight; ++i) {
      const int64_t place = k + i / 2 * kPieceDepth + threadIdx.x % 4 * 8;
      pieces[i / 2][i % 2] = place < end ? load_aligned<8>(rows[i % 2] + place) : Packed<T, 8>{};
    }
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads, 2) skinny_kernel(const __grid_constant__ Job job) {
  if constexpr (ptx::kHasSm80 && is_half<T>) {
    constexpr int kStage = depth_of(TileName::skinny, DType::bf16);
    __shared__ float partials[kWarps][kSide][kSide];
    const Problem& p = job.p;
    const Work work = job.scheduler.work(blockIdx.x);
    const bool is_gated = p.epilogue.chain.is_gated;
    const ColumnGroups groups(p.epilogue, work.n);
    const LaneRows<T> a_rows{row_of_lane<T>(p.a, work, work.m, p.m), row_of_lane<T>(p.a, work, work.m + 8, p.m)};
    const LaneRows<T> b_rows{row_of_lane<T>(p.b, work, groups.first, p.n),
                             row_of_lane<T>(p.b_up, work, groups.second, p.n)};
    const int warp = threadIdx.x / kWarpSize;
    const int64_t end = smaller(int64_t{work.k_end} * kStage, p.k);
    ptx::await_previous_kernel();

    float sums[8] = {};
    for (int64_t k = int64_t{work.k_begin} * kStage + warp * kWarpDepth; k < end; k += kWarps * kWarpDepth) {
      Packed<T, 8> a[kPiecesInFlight][2], b[kPiecesInFlight][2];
      a_rows.fetch(a, k, end), b_rows.fetch(b, k, end);
      __syncwarp();  // Keeps every load ahead of the first product.
      FASTOPS_UNROLL
      for (int i = 0; i < 4 * kPiecesInFlight; ++i) {
        const int piece = i / 4, word = i / 2 % 2 * 2, half = i % 2;
        const auto &top = a[piece][0].words, &bottom = a[piece][1].words, &right = b[piece][half].words;
        ptx::mma<T>(sums + 4 * half, {top[word], bottom[word], top[word + 1], bottom[word + 1]}, right[word],
                    right[word + 1]);
      }
    }
    FASTOPS_UNROLL
    for (int i = 0; i < 8; ++i) partials[warp][accumulator_row(i)][accumulator_col(i)] = sums[i];
    __syncthreads();

    const int row = threadIdx.x / kSide, slot = threadIdx.x % kSide;
    const int64_t col = slot < 8 ? groups.first + slot : groups.second + slot - 8;
    const bool exists = work.m + row < p.m && col < p.n && !(is_gated && slot >= 8);
    const auto products = [&](bool up, int64_t at, int) {
      const int place = !up && at < groups.first + 8 ? at - groups.first : at - groups.second + 8;
      return Vec<float, 1>{Vec<float, kWarps>::from([&](int i) { return partials[i][row][place]; }).sum()};
    };
    const Epilogue& e = p.epilogue;
    const int64_t out_row = work.matrix * p.m + work.m + row;
    // The commonest case comes first, since fetching cold code is much of the time. The barrier keeps it there.
    const bool is_plain_store = e.has<Chain<>>() && e.dtype == p.dtype && !e.bias;
    const T plain = narrow<T>(products(false, col, 1)[0]);
    if (exists && is_plain_store) static_cast<T*>(e.outputs[0])[out_row * e.stride + col] = plain;
    __syncwarp();
    if (!exists || is_plain_store) return;
    with_chain(e, [&](const auto& chain) FASTOPS_INLINE { finish_row<float, 1>(p, chain, out_row, col, products); });
  }
}

void launch_skinny(const Gpu& gpu, Job job) {
  if (!job.p.epilogue.chain.is_gated) job.p.b_up = job.p.b;  // for the second group of columns
  with_half_type(job.p.dtype, [&]<typename T>(T) {
    launch(skinny_kernel<T>, gpu, {.blocks = job.scheduler.items(), .threads = kThreads, .starts_early = true}, job);
  });
}

}  // namespace fastops::gemm
