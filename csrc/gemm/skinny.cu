// Products of at most 16 rows, as in decoding, with k contiguous in both operands.
//
// A block owns a 16x16 tile and its warps share out k, so it seldom needs a second kernel to add splits. Operands go
// from global memory straight into mma.sync: the order of k does not matter, so a lane may take any 16 bytes, provided
// that it takes the same from A and from B. Bound by memory: the bytes of B.
#include "common/runtime/launch.cuh"
#include "common/shared_tile.cuh"
#include "gemm/kernels.h"

namespace fastops::gemm {

constexpr int kSide = shape_of(TileName::skinny).m, kThreads = kSide * kSide, kWarps = kThreads / kWarpSize;
constexpr int kPieceDepth = 32, kPiecesInFlight = 4, kWarpDepth = kPiecesInFlight * kPieceDepth;

// A lane's two rows of an operand, 8 apart. Rows past the end repeat the last.
template <typename T>
struct LaneRows {
  const T* rows[2];

  FASTOPS_DEVICE LaneRows(const Operand& operand, const Work& work, int64_t first, int64_t extent) {
    FASTOPS_UNROLL
    for (int half = 0; half < 2; ++half)
      rows[half] = tile_start<T>(operand, work, smaller(first + accumulator_row(2 * half), extent - 1));
  }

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
    __shared__ float of_warp[kWarps][kSide][kSide];
    const Problem& p = job.p;
    const Work work = job.schedule.work(blockIdx.x);
    const LaneRows<T> a_rows(p.a, work, work.m, p.m), b_rows(p.b, work, work.n, p.n);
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
    for (int i = 0; i < 8; ++i) of_warp[warp][accumulator_row(i)][accumulator_col(i)] = sums[i];
    __syncthreads();

    const int row = threadIdx.x / kSide, col = threadIdx.x % kSide;
    if (work.m + row >= p.m || work.n + col >= p.n) return;
    const Epilogue& e = p.epilogue;
    const int64_t offset = (work.matrix * p.m + work.m + row) * e.stride + work.n + col;
    float z = Vec<float, kWarps>::from([&](int i) { return of_warp[i][row][col]; }).sum();
    if (e.bias) z += read<float>(e.bias, work.n + col);
    if (e.fusion == Fusion::residual) z += read<float>({const_cast<void*>(e.inputs[0]), e.dtype}, offset);
    write({e.outputs[0], e.dtype}, offset, z);
  }
}

void launch_skinny(const Gpu& gpu, const Job& job) {
  with_half_type(job.p.dtype, [&]<typename T>(T) {
    launch(skinny_kernel<T>, gpu, {.blocks = job.schedule.items(), .threads = kThreads, .starts_early = true}, job);
  });
}

}  // namespace fastops::gemm
