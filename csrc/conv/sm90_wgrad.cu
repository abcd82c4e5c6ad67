// w[split, k, r, s, c] = sum over the split's pixels of y[.., k] * x[.. at tap (r, s), c], on the wgmma pipeline.
//
// A stage is a patch of 64 pixels, which is the depth of both operands. A *column* is one tap and 64 input channels.
// In the plain tile, two consumers take 64 filters each, and share four columns. The sliding tile holds all nine taps
// of a 3 x 3 layer, or of one plane of a filter: three consumers share 64 filters, and each takes one patch with a
// halo, whose three overlapping panels are its vertical taps. Bound by the tensor cores: 2 * pixels * out_channels *
// taps * in_channels operations.
#include "conv/sm90.cuh"

namespace fastops::conv {

struct WgradJob {
  Problem p;
  Patches patches;
  bool is_sliding;
  int splits;

  constexpr int channel_blocks() const { return ceil_div(p.in_channels, kPanelCols); }
  constexpr int columns() const { return p.taps() * channel_blocks(); }
  constexpr int column_tiles() const { return is_sliding ? p.planes.taps * channel_blocks() : ceil_div(columns(), 4); }
  constexpr int filters_per_tile() const { return is_sliding ? 64 : 128; }
  constexpr int filter_tiles() const { return ceil_div(p.out_channels, filters_per_tile()); }
  constexpr int64_t tiles() const { return int64_t{p.groups} * column_tiles() * filter_tiles(); }
  // Two whole tiles of filters make a cluster, which shares x.
  constexpr int cluster() const { return p.out_channels % (2 * filters_per_tile()) == 0 ? 2 : 1; }
  constexpr int halo() const { return is_sliding ? 2 : 0; }
  constexpr int x_box_bytes() const { return (64 + halo() * patches.row_pitch()) * kPanelRowBytes; }
};

struct WgradMaps {
  TensorMap x, y;
};

template <typename T, bool kSliding>
class Wgrad {
 public:
  static constexpr int kConsumers = kSliding ? 3 : 2, kThreads = kConsumers * kWarpgroupSize + kWarpSize;
  static constexpr int kColumns = kSliding ? 3 : 4;  // of one consumer, and also the boxes of x in a stage
  static constexpr int kStages = 4;

  struct Stage {
    char y[kSliding ? 1 : 2][kSquarePanelBytes], x[kColumns][(kSliding ? 2 : 1) * kSquarePanelBytes];
  };
  using Pipeline = WgmmaPipeline<Stage, kStages>;

  // The tiles of one split run side by side, and share its pixels in L2.
  FASTOPS_DEVICE explicit Wgrad(const WgradJob& job)
      : job_(job),
        p_(job.p),
        matrix_(blockIdx.x / uint32_t(job.column_tiles() * job.filter_tiles())),
        column_tile_(blockIdx.x / job.filter_tiles() % job.column_tiles()),
        first_filter_(blockIdx.x % job.filter_tiles() * job.filters_per_tile()),
        y_panels_(kSliding || first_filter_ + 64 >= p_.out_channels ? 1 : 2),
        split_(job.patches, job.splits, uint32_t(matrix_) / p_.groups) {}

  FASTOPS_DEVICE void run(const WgradMaps& maps) const {
    const int warp = warp_index(), consumers = kSliding ? kConsumers : y_panels_;
    if (threadIdx.x == 0) ptx::prefetch(maps.x), ptx::prefetch(maps.y);
    Pipeline& pipeline = Pipeline::start(4 * consumers, job_.cluster());
    ptx::await_previous_kernel();
    if (warp == 4 * kConsumers) {
      if (ptx::elect_one()) is_5d(p_) ? produce<true>(pipeline, maps) : produce<false>(pipeline, maps);
    } else if (warp < 4 * consumers) {
      float results[32 * kColumns];
      multiply(results, {pipeline, job_.cluster(), warp / 4});
      store(results, warp / 4);
    }
  }

 private:
  struct Column {
    int plane, row, col, channel;  // A plane past the last tap marks a column that does not exist.
  };

  FASTOPS_DEVICE Column column(int consumer, int i) const {
    const unsigned index = kSliding ? column_tile_ : column_tile_ * kColumns + i, tap = index / job_.channel_blocks();
    const int channel = index % job_.channel_blocks() * kPanelCols;
    if (kSliding) return {int(tap), i, consumer, channel};
    const unsigned line = tap / p_.cols.taps;
    return {int(line / p_.rows.taps), int(line % p_.rows.taps), int(tap % p_.cols.taps), channel};
  }

  // Columns that do not exist keep stale values, which reach only results that are never stored.
  template <bool k5d>
  FASTOPS_DEVICE void produce(Pipeline& pipeline, const WgradMaps& maps) const {
    Column boxes[kColumns];
    FASTOPS_UNROLL
    for (int i = 0; i < kColumns; ++i) boxes[i] = kSliding ? column(i, 0) : column(0, i);
    const int box_count = kSliding ? kColumns : smaller(job_.columns() - column_tile_ * kColumns, kColumns);
    const int bytes = y_panels_ * kSquarePanelBytes + box_count * job_.x_box_bytes();
    const int group = uint32_t(matrix_) % p_.groups;
    typename Pipeline::Producer producer{pipeline, job_.cluster()};
#pragma unroll 1
    for (int step = 0; step < split_.count; ++step) {
      const Pixel corner = job_.patches.corner(split_.first + step);
      producer.fill(bytes, [&](Stage& stage, ptx::Mbarrier& full) FASTOPS_INLINE {
        for (int i = 0; i < y_panels_; ++i)
          load_box<k5d>(false, 0, stage.y[i], maps.y, coordinates(first_filter_ + 64 * i, corner, group), full);
        FASTOPS_UNROLL
        for (int i = 0; i < kColumns; ++i) {
          const Pixel source{corner.image, p_.rows.at(corner.row, boxes[i].row), p_.cols.at(corner.col, boxes[i].col),
                             p_.planes.at(corner.plane, boxes[i].plane)};
          if (i < box_count)
            load_box<k5d>(job_.cluster() > 1, step + i, stage.x[i], maps.x,
                          coordinates(boxes[i].channel, source, group), full);
        }
      });
    }
    producer.finish();
  }

  FASTOPS_DEVICE void multiply(float (&results)[32 * kColumns], typename Pipeline::Consumer consumer) const {
    const int column_pitch = kSliding ? job_.patches.row_pitch() * kPanelRowBytes : kSquarePanelBytes;
    consumer.multiply(results, split_.count, [&](const Stage& stage, int, bool accumulate) FASTOPS_INLINE {
      const PanelDescriptor<true> y(stage.y[kSliding ? 0 : consumer.index]);
      PanelDescriptor<true, 0> x(stage.x[kSliding ? consumer.index : 0]);
      x.low |= column_pitch >> 4 << 16;  // The distance between panels, known only at run time.
      FASTOPS_UNROLL
      for (int k = 0; k < 4; ++k)
        ptx::wgmma<T, 64 * kColumns, true, true>(results, y.at(k), x.at(k), k > 0 || accumulate);
    });
  }

  // Straight from the registers: four lanes fill a sector, and a block does this only once.
  FASTOPS_DEVICE void store(const float (&results)[32 * kColumns], int consumer) const {
    const int filter =
        first_filter_ + (kSliding ? 0 : 64 * consumer) + threadIdx.x / kWarpSize % 4 * 16 + accumulator_row(0);
    const int64_t size = p_.filter_size();
    float* filters = static_cast<float*>(p_.w.data) + (int64_t{matrix_} * p_.out_channels + filter) * size;
    FASTOPS_UNROLL
    for (int i = 0; i < kColumns; ++i) {
      const Column place = column(consumer, i);
      if (place.plane >= p_.planes.taps) break;
      const int tap = (place.plane * p_.rows.taps + place.row) * p_.cols.taps + place.col;
      float* out = filters + tap * p_.in_pitch() + place.channel + accumulator_col(0);
      FASTOPS_UNROLL
      for (int j = 0; j < 32; j += 2) {
        const int down = j / 2 % 2 * 8, across = j / 4 * 8;
        if (filter + down >= p_.out_channels || place.channel + across >= p_.in_channels) continue;
        store_aligned(out + down * size + across, Packed<float, 2>{results[32 * i + j], results[32 * i + j + 1]});
      }
    }
  }

  const WgradJob& job_;
  const Problem& p_;
  int matrix_;  // split * groups + group
  int column_tile_, first_filter_, y_panels_;
  Split split_;
};

template <typename T, bool kSliding>
__global__ void __launch_bounds__(Wgrad<T, kSliding>::kThreads, 1)
    sm90_wgrad_kernel(const __grid_constant__ WgradJob job, const __grid_constant__ WgradMaps maps) {
  if constexpr (ptx::kHasSm90 && is_half<T>) Wgrad<T, kSliding>(job).run(maps);
}

namespace {

double clocks_per_patch(const WgradJob& job) {
  const int y = job.filters_per_tile() * kPanelRowBytes, x = (job.is_sliding ? 3 : 4) * job.x_box_bytes();
  const int shared = job.cluster() > 1 ? x : 0;
  return clocks_for(job.is_sliding ? 1152 : 1024, y + x - shared, shared);
}

WgradJob plan(const Gpu& gpu, const Problem& p) {
  const bool is_sliding = p.rows.taps == 3 && p.cols.taps == 3 && p.rows.stride == 1 && p.rows.dilation == 1;
  const auto cost = [&](const Patches& shape) {
    const WgradJob job{p, shape, is_sliding};
    const bool fits_stage = !is_sliding || (can_slide(p, shape) && job.x_box_bytes() <= 2 * kSquarePanelBytes);
    return fits_box(p, shape) && fits_stage ? clocks_per_patch(job) : kUnusable;
  };
  return {p, cached_search(p, gpu.multiprocessors, [&] { return choose_patches(p, 64, cost); }), is_sliding};
}

}  // namespace

int sm90_wgrad_splits(const Gpu& gpu, const Problem& p) {
  const WgradJob job = plan(gpu, p);
  return choose_splits(p, job.patches, job.tiles(), gpu.multiprocessors, clocks_per_patch(job));
}

void sm90_wgrad(const Gpu& gpu, const Problem& p, int splits) {
  WgradJob job = plan(gpu, p);
  job.splits = splits;
  const WgradMaps maps{x_map(gpu, p, job.patches, job.halo()), y_map(gpu, p, job.patches)};
  with_half_type(p.dtype, [&]<typename T>(T) {
    const auto run = [&]<int kSliding>(Constant<kSliding>) {
      using Kernel = Wgrad<T, kSliding>;
      launch(sm90_wgrad_kernel<T, kSliding>, gpu,
             {.blocks = job.tiles() * splits,
              .threads = Kernel::kThreads,
              .shared_bytes = sizeof(typename Kernel::Pipeline),
              .cluster = job.cluster(),
              .starts_early = true},
             job, maps);
    };
    job.is_sliding ? run(Constant<true>{}) : run(Constant<false>{});
  });
}

}  // namespace fastops::conv
