// W b and W^T low in one pass over a wide W, where b and low have the few columns of an adapter's rank.
//
// A block streams a tile of W through shared memory. For W b each warp takes eight rows of a stage, and for W^T low a
// quarter of its columns, so no sum crosses warps. Each tile leaves a share of both products, which place() adds up.
// Bound by reading W once, where two GEMMs would read it twice and pad the rank to their tile.
#include "common/runtime/launch.cuh"
#include "common/shared_tile.cuh"
#include "lora/lora.h"

namespace fastops::lora {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize, kStages = 5;
constexpr int kCols = ThinProducts::kTileCols, kRows = ThinProducts::kStageRows, kRanks = ThinProducts::kMostRanks;
constexpr int kWarpCols = kCols / kWarps;

template <typename T>
struct Stage {
  union {
    SharedTile<T, kRows, kCols> wide;
    SharedTile<T, kCols, kRanks> b;  // in the last stage, until it is in registers
  };
  SharedTile<T, kRows, kRanks> low;
};

// The warp's eight rows times b. They are the B operand, so the result is transposed.
template <typename T, int kBlocks>
FASTOPS_DEVICE void write_row_sums(float* out, int rows, const Stage<T>& stage,
                                   const uint32_t (&b)[kBlocks][kCols / 16][4]) {
  const int lane = threadIdx.x % kWarpSize, first = 8 * warp_index();
  float sums[kBlocks][2][4] = {};  // Two chains hide the latency of mma.
  each_index<kCols / 32>([&](int k) FASTOPS_INLINE {
    uint32_t w[4];
    ptx::load_matrices<false>(w, ptx::shared_address(stage.wide.at(first + lane % 8, 32 * k + lane / 8 * 8)));
    each_index<2 * kBlocks>(
        [&](int i) { ptx::mma<T>(sums[i / 2][i % 2], b[i / 2][2 * k + i % 2], w[i % 2 * 2], w[i % 2 * 2 + 1]); });
  });
  each_index<4 * kBlocks>([&](int i) {
    const int row = first + accumulator_col(i % 4), rank = i / 4 * 16 + accumulator_row(i % 4);
    if (row < rows) out[row * 16 * kBlocks + rank] = sums[i / 4][0][i % 4] + sums[i / 4][1][i % 4];
  });
}

template <typename T, int kBlocks>
FASTOPS_DEVICE void add_col_sums(float (&sums)[kWarpCols / 16][8 * kBlocks], const Stage<T>& stage) {
  each_index<kRows / 16>([&](int k) FASTOPS_INLINE {
    uint32_t low[kBlocks][4], w[4];
    each_index<kBlocks>([&](int n) { stage.low.template load_b<true>(low[n], 16 * n, 16 * k); });
    each_index<kWarpCols / 16>([&](int m) FASTOPS_INLINE {
      stage.wide.template load_a<true>(w, kWarpCols * warp_index() + 16 * m, 16 * k);
      each_index<2 * kBlocks>(
          [&](int n) { ptx::mma<T>(sums[m] + 4 * n, w, low[n / 2][n % 2 * 2], low[n / 2][n % 2 * 2 + 1]); });
    });
  });
}

// kBlocks counts blocks of 16 ranks.
template <typename T, int kBlocks>
__global__ void __launch_bounds__(kThreads, 2)
    thin_products_kernel(const __grid_constant__ ThinProducts p, int tiles_across) {
  if constexpr (ptx::kHasSm80) {
    int across = blockIdx.x % tiles_across, index = 0;
    while (across * int64_t{kCols} >= p.bands[index].cols) across -= ceil_div(p.bands[index++].cols, kCols);
    const Band& band = p.bands[index];
    const int64_t down = blockIdx.x / tiles_across, first_row = down * p.tile_rows, first_col = across * kCols;
    const int rows = smaller(p.rows - first_row, p.tile_rows), cols = band.cols - first_col;
    const T* wide = p.wide.as<T>() + first_row * p.wide_stride + band.first_col + first_col;
    auto* stages = dynamic_shared<Stage<T>>();
    const auto fetch = [&](int row) FASTOPS_INLINE {
      Stage<T>& stage = stages[row / kRows % kStages];
      if (row < rows) {
        stage.wide.template fill_async<kThreads>(wide + row * p.wide_stride, p.wide_stride, rows - row, cols);
        if (band.low)
          stage.low.template fill_async<kThreads>(static_cast<const T*>(band.low) + (first_row + row) * p.thin_stride,
                                                  p.thin_stride, rows - row, band.ranks);
      }
      ptx::commit_copies();
    };

    ptx::await_previous_kernel();
    auto& staged_b = stages[kStages - 1].b;
    if (band.b)
      staged_b.template fill_async<kThreads>(static_cast<const T*>(band.b) + first_col * p.thin_stride, p.thin_stride,
                                             cols, band.ranks);
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) fetch(stage * kRows);
    ptx::await_copies<kStages - 2>();
    __syncthreads();
    uint32_t b[kBlocks][kCols / 16][4];
    each_index<kBlocks * kCols / 16>([&](int i) FASTOPS_INLINE {
      staged_b.template load_a<true>(b[i % kBlocks][i / kBlocks], i % kBlocks * 16, i / kBlocks * 16);
    });

    float sums[kWarpCols / 16][8 * kBlocks] = {};
    for (int row = 0; row < rows; row += kRows) {
      ptx::await_copies<kStages - 2>();
      __syncthreads();
      fetch(row + (kStages - 1) * kRows);
      const Stage<T>& stage = stages[row / kRows % kStages];
      if (band.b)
        write_row_sums(band.row_sums + (int64_t{across} * p.rows + first_row + row) * 16 * kBlocks, rows - row, stage,
                       b);
      if (band.low) add_col_sums<T, kBlocks>(sums, stage);
    }

    if (!band.low) return;
    const auto& strides = band.col_sums_strides;
    each_index<kWarpCols / 16>([&](int m) FASTOPS_INLINE {
      each_index<8 * kBlocks>([&](int i) {
        const int col = kWarpCols * warp_index() + 16 * m + accumulator_row(i);
        if (col < round_up(cols, 8))
          band.col_sums[down * strides[0] + (first_col + col) * strides[1] + accumulator_col(i) * strides[2]] =
              sums[m][i];
      });
    });
  }
}

template <typename T>
void multiply_as(const Gpu& gpu, const ThinProducts& p) {
  int across = 0;
  for (const Band& band : std::span(p.bands, p.count)) across += ceil_div(band.cols, kCols);
  launch(p.padded_ranks == 16 ? thin_products_kernel<T, 1> : thin_products_kernel<T, 2>, gpu,
         {.blocks = int64_t{across} * ceil_div(p.rows, p.tile_rows),
          .threads = kThreads,
          .shared_bytes = kStages * sizeof(Stage<T>),
          .starts_early = true},
         p, across);
}

}  // namespace

void multiply(const Gpu& gpu, const ThinProducts& p) {
  p.wide.dtype == DType::bf16 ? multiply_as<bf16>(gpu, p) : multiply_as<f16>(gpu, p);
}

}  // namespace fastops::lora
