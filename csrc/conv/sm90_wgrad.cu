// wgrad in half types, where wgmma transposes both operands as it reads them; and the plan for every type.
//
// In the plain tile, two consumers take 64 filters each, and share four columns. The sliding tile holds all nine taps
// of a 3 x 3 layer, or of one plane of a filter: three consumers share 64 filters, and each takes one patch with a
// halo, whose three overlapping panels are its vertical taps.
#include "conv/sm90_wgrad.cuh"

namespace fastops::conv {

template <typename T, bool kSliding, typename Tile = WgradTile<T, kSliding ? 64 : 128, kSliding>>
class Wgrad : Tile {
  using Stage = typename Tile::Stage;
  using Tile::job_, Tile::p_;

 public:
  static constexpr int kConsumers = kSliding ? 3 : 2, kThreads = kConsumers * kWarpgroupSize + kWarpSize;
  static constexpr int kColumns = Tile::kBoxes;  // of one consumer
  using Pipeline = WgmmaPipeline<Stage, Tile::kStages>;
  using Tile::Tile;

  FASTOPS_DEVICE void run(const WgradMaps& maps) const {
    const int warp = warp_index(), consumers = kSliding ? kConsumers : this->y_panels_;
    if (threadIdx.x == 0) ptx::prefetch(maps.x), ptx::prefetch(maps.y);
    Pipeline& pipeline = Pipeline::start(4 * consumers, job_.cluster());
    ptx::await_previous_kernel();
    if (warp == 4 * kConsumers) {
      if (ptx::elect_one()) this->produce(pipeline, maps);
    } else if (warp < 4 * consumers) {
      float results[32 * kColumns];
      multiply(results, {pipeline, job_.cluster(), warp / 4});
      store(results, warp / 4);
    }
  }

 private:
  FASTOPS_DEVICE void multiply(float (&results)[32 * kColumns], typename Pipeline::Consumer consumer) const {
    const int column_pitch = kSliding ? job_.patches.row_pitch() * kPanelRowBytes : kSquarePanelBytes;
    consumer.multiply(results, this->split_.count, [&](const Stage& stage, int, bool accumulate) FASTOPS_INLINE {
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
    const int filter = (kSliding ? 0 : 64 * consumer) + threadIdx.x / kWarpSize % 4 * 16 + accumulator_row(0);
    const int filters = p_.out_channels - this->first_filter_;
    const int64_t size = p_.filter_size();
    FASTOPS_UNROLL
    for (int i = 0; i < kColumns; ++i) {
      const auto place = kSliding ? this->column(consumer, i) : this->column(i);
      if (place.plane >= p_.planes.taps) break;
      float* out = this->results_of(place, filter) + accumulator_col(0);
      FASTOPS_UNROLL
      for (int j = 0; j < 32; j += 2) {
        const int down = j / 2 % 2 * 8, across = j / 4 * 8;
        if (filter + down >= filters || place.channel + across >= p_.in_channels) continue;
        store_aligned(out + down * size + across, Packed<float, 2>{results[32 * i + j], results[32 * i + j + 1]});
      }
    }
  }
};

template <typename T, bool kSliding>
__global__ void __launch_bounds__(Wgrad<T, kSliding>::kThreads, 1)
    sm90_wgrad_kernel(const __grid_constant__ WgradJob job, const __grid_constant__ WgradMaps maps) {
  if constexpr (ptx::kHasSm90 && is_half<T>) Wgrad<T, kSliding>(job).run(maps);
}

namespace {

double clocks_per_patch(const WgradJob& job) {
  const int y = job.filters_per_tile() * kPanelRowBytes, x = job.x_boxes() * job.x_box_bytes();
  const int shared = job.cluster() > 1 ? x : 0;
  return clocks_for(job.is_sliding ? 1152 : 8 * job.filters_per_tile(), y + x - shared, shared);
}

WgradJob plan(const Gpu& gpu, const Problem& p) {
  const bool is_3x3 = p.rows.taps == 3 && p.cols.taps == 3 && p.rows.stride == 1 && p.rows.dilation == 1;
  const bool is_sliding = is_3x3 && p.dtype != DType::f32;
  const auto cost = [&](const Patches& shape) {
    const WgradJob job{p, shape, is_sliding};
    const bool fits_stage = !is_sliding || (can_slide(p, shape) && job.x_box_bytes() <= 2 * kSquarePanelBytes);
    return fits_box(p, shape) && fits_stage ? clocks_per_patch(job) : kUnusable;
  };
  const auto search = [&] { return choose_patches(p, panel_channels(p.dtype), cost); };
  return {p, cached_search(p, gpu.multiprocessors, search), is_sliding};
}

}  // namespace

int sm90_wgrad_splits(const Gpu& gpu, const Problem& p) {
  const WgradJob job = plan(gpu, p);
  return choose_splits(p, job.patches, job.tiles(), gpu.multiprocessors, clocks_per_patch(job));
}

void sm90_wgrad(const Gpu& gpu, const Problem& p, int splits) {
  WgradJob job = plan(gpu, p);
  job.splits = splits;
  const WgradMaps maps{x_map(gpu, p, job.patches, job.halo()), y_map(gpu, p, job.patches, true)};
  if (job.is_tf32()) return launch_tf32_wgrad(gpu, job, maps);
  with_half_type(p.dtype, [&]<typename T>(T) {
    const auto run = [&]<int kSliding>(Constant<kSliding>) {
      launch(sm90_wgrad_kernel<T, kSliding>, gpu, wgrad_shape<Wgrad<T, kSliding>>(job), job, maps);
    };
    job.is_sliding ? run(Constant<true>{}) : run(Constant<false>{});
  });
}

}  // namespace fastops::conv
