// products = the sum over the pixels of left right^T;  sums = that of left
//
// It is a weight's gradient in all but accuracy. A covariance is the small difference of such sums, and tensor cores
// round toward zero, which over thousands of pixels loses four digits. So each short run starts from zero, and is added
// to a total in float32.
//
// A block takes one tile over a share of the pixels. Two warpgroups multiply a panel of `left` each, and beside the
// producer two warps add up the same panels. Bound by memory: each operand is read once.
#include "common/column_sum.cuh"
#include "common/runtime/tensor_map.h"
#include "common/shared_tile.cuh"
#include "common/wgmma_pipeline.cuh"
#include "folding/folding.h"

namespace fastops::folding {

constexpr int kTileRows = 2 * kPanelCols, kStagePixels = 64, kRunStages = 2, kSumThreads = 3 * kWarpgroupSize;

using Panel = SharedTile<bf16, kStagePixels, kPanelCols>;

template <int kCols>
struct SumStage {
  Panel left[kTileRows / kPanelCols], right[kCols / kPanelCols];
};

template <int kCols>
using SumPipeline = WgmmaPipeline<SumStage<kCols>, (192 << 10) / sizeof(SumStage<kCols>)>;

struct SumJob {
  TensorMap left, right;
  int rows, cols;  // of the products
  int tiles_across, tiles, stages, splits;
  bool is_square;  // Both operands are one tensor, so a tile on the diagonal loads it once.
  float* parts;    // PixelSums::size() for each split
};

static FASTOPS_DEVICE Vec<float, 8> sum_of_rows(const Panel& panel, Vec<float, 8> sums) {
  const int lane = threadIdx.x % kWarpSize;
  each_index<kStagePixels / 4>(
      [&](int i) { sums += load_aligned<8>(panel.at(4 * i + lane / 8, lane % 8 * 8)).unpack(); });
  return sums;
}

template <int kCols>
__global__ void __launch_bounds__(kSumThreads, 1) pixel_sums_kernel(const __grid_constant__ SumJob job) {
  if constexpr (ptx::kHasSm90 && kCols > 0) {  // Only a test that depends on a parameter discards the body.
    using Pipeline = SumPipeline<kCols>;
    using Stage = SumStage<kCols>;
    const int tile = blockIdx.x % job.tiles, split = blockIdx.x / job.tiles, warp = warp_index();
    const int row = tile / job.tiles_across * kTileRows, col = tile % job.tiles_across * kCols;
    const int left_panels = ceil_div(smaller(job.rows - row, kTileRows), kPanelCols), summers = col ? 0 : left_panels;
    const bool is_diagonal = job.is_square && row == col;
    const int right_panels = is_diagonal ? 0 : ceil_div(smaller(job.cols - col, kCols), kPanelCols);
    // The splits take turns, so that they move through memory together.
    const int steps = ceil_div(job.stages - split, job.splits);
    float* const part = job.parts + int64_t{split} * job.rows * (job.cols + 1);
    Pipeline& pipeline = Pipeline::start(4 * left_panels + summers, 1);
    ptx::await_previous_kernel();

    if (warp == 8 && ptx::elect_one()) {
      typename Pipeline::Producer producer{pipeline, 1};
      // Last to first, since the kernel before left its last pixels in L2.
      for (int place = job.stages - 1 - split; place >= 0; place -= job.splits) {
        producer.fill((left_panels + right_panels) * sizeof(Panel), [&](Stage& stage, ptx::Mbarrier& full) {
          const auto at = [&](int first, int panel) {
            return Coordinates{first + panel * kPanelCols, place * kStagePixels};
          };
          for (int i = 0; i < left_panels; ++i) ptx::tma_load(stage.left + i, job.left, at(row, i), full);
          for (int i = 0; i < right_panels; ++i) ptx::tma_load(stage.right + i, job.right, at(col, i), full);
        });
      }
    } else if (warp > 8 && warp - 9 < summers) {
      typename Pipeline::Reader reader{pipeline, 1};
      Vec<float, 8> sums = {};
      for (int step = 0; step < steps; ++step)
        reader.next([&](const Stage& stage) FASTOPS_INLINE { sums = sum_of_rows(stage.left[warp - 9], sums); });
      for (int distance : {8, 16})
        sums = sums.map([&](float part) { return part + __shfl_xor_sync(kAllLanes, part, distance); });
      const int lane = threadIdx.x % kWarpSize, first = row + (warp - 9) * kPanelCols + 8 * lane;
      if (lane < 8 && first < job.rows) store(part + job.rows * job.cols + first, sums, 8);
    } else if (warp < 4 * left_panels) {
      typename Pipeline::Consumer consumer{pipeline, 1, warp / 4};
      float totals[kCols / 2] = {}, run[kCols / 2];
      for (int done = 0; done < steps; done += kRunStages) {
        consumer.multiply(
            run, smaller(steps - done, kRunStages), [&](const Stage& stage, int, bool accumulate) FASTOPS_INLINE {
              const PanelDescriptor<true> a(stage.left + consumer.index), b(is_diagonal ? stage.left : stage.right);
              each_index<4>(
                  [&](int k) { ptx::wgmma<bf16, kCols, true, true>(run, a.at(k), b.at(k), k > 0 || accumulate); });
            });
        each_index<kCols / 2>([&](int i) { totals[i] += run[i]; });
      }
      each_index<kCols / 4>([&](int pair) {
        const int r = row + 16 * warp + accumulator_row(2 * pair), c = col + accumulator_col(2 * pair);
        if (r < job.rows && c < job.cols)
          store_aligned(part + r * job.cols + c, Packed<float, 2>{totals[2 * pair], totals[2 * pair + 1]});
      });
    }
  }
}

static int tile_cols(const PixelSums& p) { return p.cols > kPanelCols ? 2 * kPanelCols : kPanelCols; }

static int tiles_of(const PixelSums& p) { return ceil_div(p.rows, kTileRows) * ceil_div(p.cols, tile_cols(p)); }

int pixel_splits(const Gpu& gpu, const PixelSums& p) {
  return smaller(larger(gpu.multiprocessors / tiles_of(p), 1), ceil_div(p.pixels, kStagePixels));
}

void sum_over_pixels(const Gpu& gpu, const PixelSums& p, float* workspace) {
  const auto map_of = [&](const bf16* data, int channels) {
    return make_tensor_map(gpu, {.data = data,
                                 .sizes = {channels, p.pixels, 1, 1},
                                 .strides = {channels},
                                 .box_rows = kStagePixels,
                                 .dtype = DType::bf16});
  };
  const int splits = pixel_splits(gpu, p);
  const SumJob job{.left = map_of(p.left, p.rows),
                   .right = map_of(p.right, p.cols),
                   .rows = p.rows,
                   .cols = p.cols,
                   .tiles_across = int(ceil_div(p.cols, tile_cols(p))),
                   .tiles = tiles_of(p),
                   .stages = int(ceil_div(p.pixels, kStagePixels)),
                   .splits = splits,
                   .is_square = p.left == p.right && p.rows == p.cols,
                   .parts = workspace};
  const auto run = [&](auto cols) {
    launch(pixel_sums_kernel<cols.value>, gpu,
           {.blocks = job.tiles * splits,
            .threads = kSumThreads,
            .shared_bytes = sizeof(SumPipeline<cols.value>),
            .starts_early = true},
           job);
  };
  tile_cols(p) == kPanelCols ? run(Constant<kPanelCols>{}) : run(Constant<2 * kPanelCols>{});
  const Buffer parts{workspace, DType::f32};
  launch_column_sum<float>(gpu, {.in = parts, .out = parts, .rows = splits, .cols = p.size()});
}

}  // namespace fastops::folding
