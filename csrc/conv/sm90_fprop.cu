// fprop and dgrad on Hopper: a persistent kernel on the wgmma pipeline.
//
// Filters are wgmma's A and pixels its B, so a layer of 64 filters still gets the widest instruction. One thread
// streams patches of x and panels of w into a ring, and two consumers multiply 64 filters by 256 pixels each. In the
// wide tile they share a patch. In the narrow one they play ping-pong on alternate patches; it reads the most for each
// operation, so there a patch comes with a halo, and serves up to three vertical taps. The two blocks of a cluster load
// their common operand once. Bound by the tensor cores: 2 * pixels * out_channels * taps * in_channels operations.
#include "conv/methods.h"
#include "conv/sm90_epilogue.cuh"

namespace fastops::conv {

// The operand that the two blocks of a cluster have in common.
enum class Sharing { none, x, w };

struct FpropJob {
  Problem p;
  Patches patches;
  bool is_narrow;
  int channel_tiles;  // of one group
  int64_t items;
  int taps_per_stage = 1;  // vertical ones
  Sharing sharing = Sharing::none;

  constexpr int cluster() const { return sharing == Sharing::none ? 1 : 2; }
  // A step is one tap and 128 bytes of input channels.
  constexpr int steps() const { return p.taps() * ceil_div(p.in_channels, panel_channels(p.dtype)); }
  constexpr int halo() const { return (taps_per_stage - 1) * larger(p.rows.dilation, -p.rows.dilation); }
  // The rows of the halo that lie above a stage's first tap.
  constexpr int lead() const { return p.rows.dilation < 0 ? halo() : 0; }
  constexpr int patch_bytes() const { return (kPatchPixels + halo() * patches.row_pitch()) * kPanelRowBytes; }
};

struct FpropMaps {
  TensorMap x, w, y;
};

constexpr int kNarrowPatchBytes = 320 * kPanelRowBytes, kMostTapsPerStage = 3;
constexpr int kLongestHaloDilation = 8;  // Beyond it no halo fits.

template <typename T, bool kNarrow>
struct Fprop {
  static constexpr int kChannels = kNarrow ? 64 : 128, kStages = kNarrow ? 3 : 4;

  struct Stage {
    char x[kNarrow ? kNarrowPatchBytes : kPatchPixels * kPanelRowBytes];
    char w[kNarrow ? kMostTapsPerStage : 2][kSquarePanelBytes];  // for each tap, or for each consumer
  };
  using Pipeline = WgmmaPipeline<Stage, kStages, typename PatchWriter<T>::Panels[2], kNarrow>;

  // The tiles of one patch run side by side, and share it in L2.
  template <typename Visit>
  static FASTOPS_DEVICE void each_tile(const FpropJob& job, Visit&& visit) {
    for (uint32_t item = blockIdx.x; item < uint32_t(job.items); item += gridDim.x) {
      const uint32_t matrix = item / job.channel_tiles, patch = job.p.groups == 1 ? matrix : matrix / job.p.groups;
      visit(patch, int(matrix - patch * job.p.groups), int(item % job.channel_tiles) * kChannels);
    }
  }

  template <bool k5d>
  static FASTOPS_DEVICE void produce(Pipeline& pipeline, const FpropJob& job, const FpropMaps& maps) {
    const Problem& p = job.p;
    const int panels = kNarrow ? job.taps_per_stage : 2, bytes = job.patch_bytes() + panels * kSquarePanelBytes;
    typename Pipeline::Producer producer{pipeline, job.cluster()};
    each_tile(job, [&](uint32_t patch, int group, int first_filter) FASTOPS_INLINE {
      const Pixel corner = job.patches.corner(patch);
      const auto load_tap = [&](int t, int r, int s) FASTOPS_INLINE {
        const Pixel source{corner.image, p.rows.at(corner.row, r) - job.lead(), p.cols.at(corner.col, s),
                           p.planes.at(corner.plane, t)};
#pragma unroll 1
        for (int channel = 0; channel < p.in_channels; channel += kPanelRowBytes / sizeof(T)) {
          producer.fill(bytes, [&](Stage& stage, ptx::Mbarrier& full) FASTOPS_INLINE {
            const int turn = producer.cursor.stage;
            load_box<k5d>(job.sharing == Sharing::x, turn, stage.x, maps.x, coordinates(channel, source, group), full);
#pragma unroll 1
            for (int i = 0; i < panels; ++i) {
              const int filter = first_filter + (kNarrow ? 0 : 64 * i), row = r + (kNarrow ? i : 0);
              const int inner = p.transposed_filters ? filter : channel;
              const int outer = p.transposed_filters ? channel : filter;
              load_box<k5d>(job.sharing == Sharing::w, i, stage.w[i], maps.w, {{inner, outer, s, row}, t + group},
                            full);
            }
          });
        }
      };
#pragma unroll 1
      for (int t = 0; t < (k5d ? p.planes.taps : 1); ++t) {
#pragma unroll 1
        for (int r = 0; r < p.rows.taps; r += job.taps_per_stage) {
#pragma unroll 1
          for (int s = 0; s < p.cols.taps; ++s) load_tap(t, r, s);
        }
      }
    });
    producer.finish();
  }

  template <bool kTransposed>
  static FASTOPS_DEVICE void multiply(PatchResults& results, typename Pipeline::Consumer& consumer, const FpropJob& job,
                                      int steps) {
    const int row_bytes = job.patches.row_pitch() * kPanelRowBytes;
    const auto issue = [&](const Stage& stage, int tap, bool accumulate) FASTOPS_INLINE {
      const PanelDescriptor<kTransposed> w(stage.w[kNarrow ? tap : consumer.index]);
      const PanelDescriptor<false> x(stage.x + (kNarrow ? (job.lead() + tap * job.p.rows.dilation) * row_bytes : 0));
      FASTOPS_UNROLL
      for (int k = 0; k < 4; ++k)
        ptx::wgmma<T, kPatchPixels, kTransposed, false>(results, w.at(k), x.at(k), k > 0 || accumulate);
    };
    consumer.multiply(results, steps, issue, kNarrow ? job.taps_per_stage : 1);
  }

  static FASTOPS_DEVICE void consume(Pipeline& pipeline, const FpropJob& job, const FpropMaps& maps, int index) {
    const Problem& p = job.p;
    const PatchWriter<T> writer(p, job.patches, maps.y, pipeline.staging[index], 1 + index);
    const int steps = job.steps();
    typename Pipeline::Consumer consumer{pipeline, job.cluster(), index};
    each_tile(job, [&](uint32_t patch, int group, int first_filter) FASTOPS_INLINE {
      if (!consumer.claim(steps / job.taps_per_stage)) return;
      PatchResults results;
      if (is_half<T> && p.transposed_filters) {
        multiply<is_half<T>>(results, consumer, job, steps);
      } else {
        multiply<false>(results, consumer, job, steps);
      }
      if (!kNarrow) first_filter += 64 * index;
      if (first_filter < p.out_channels) writer.write(results, patch, group, first_filter);
    });
    writer.finish();
  }

  static FASTOPS_DEVICE void run(const FpropJob& job, const FpropMaps& maps) {
    const int warp = warp_index();
    if (threadIdx.x == 0) ptx::prefetch(maps.x), ptx::prefetch(maps.w), ptx::prefetch(maps.y);
    Pipeline& pipeline = Pipeline::start(kNarrow ? 4 : 8, job.cluster());
    ptx::await_previous_kernel();
    if (warp >= 8) {
      ptx::shrink_registers<56>();
      if (warp == 8 && ptx::elect_one())
        is_5d(job.p) ? produce<true>(pipeline, job, maps) : produce<false>(pipeline, job, maps);
    } else {
      ptx::grow_registers<224>();
      consume(pipeline, job, maps, warp / 4);
    }
  }
};

constexpr int kFpropThreads = 3 * kWarpgroupSize;

template <typename T, bool kNarrow>
__global__ void __launch_bounds__(kFpropThreads, 1)
    sm90_fprop_kernel(const __grid_constant__ FpropJob job, const __grid_constant__ FpropMaps maps) {
  if constexpr (ptx::kHasSm90 && sizeof(T) > 0) Fprop<T, kNarrow>::run(job, maps);
}

namespace {

FpropJob job_with(const Problem& p, const Patches& patches, bool is_narrow) {
  const int channel_tiles = ceil_div(p.out_channels, is_narrow ? 64 : 128);
  FpropJob job{p, patches, is_narrow, channel_tiles, patches.count() * p.groups * channel_tiles};
  if (channel_tiles % 2 == 0) job.sharing = Sharing::x;
  if (channel_tiles * p.groups == 1 && job.items % 2 == 0 && p.taps() > 1) job.sharing = Sharing::w;
  if (is_narrow && can_slide(p, patches) && std::abs(p.rows.dilation) <= kLongestHaloDilation) {
    job.taps_per_stage = kMostTapsPerStage;
    while (p.rows.taps % job.taps_per_stage != 0 || job.patch_bytes() > kNarrowPatchBytes) --job.taps_per_stage;
  }
  return job;
}

double clocks_per_tile(const FpropJob& job) {
  const double epilogue = 1250 * size_of(job.p.dtype);
  const int panels = job.is_narrow ? 1 : 2;
  const double x = double(job.patch_bytes()) / job.taps_per_stage, w = panels * kSquarePanelBytes;
  const double shared = job.sharing == Sharing::x ? x : job.sharing == Sharing::w ? w : 0;
  const double mainloop = job.steps() * clocks_for(512 * panels, x + w - shared, shared);
  return job.is_narrow ? larger(mainloop, (mainloop + epilogue) / 2) : mainloop + epilogue;
}

FpropJob plan(const Gpu& gpu, const Problem& p) {
  const auto best_job = [&](bool is_narrow) {
    const auto cost = [&](const Patches& shape) {
      return fits_box(p, shape) ? clocks_per_tile(job_with(p, shape, is_narrow)) : kUnusable;
    };
    return job_with(p, choose_patches(p, kPatchPixels, cost), is_narrow);
  };
  const auto clocks = [&](const FpropJob& job) {
    return ceil_div(checked_tiles(job.items), gpu.multiprocessors) * clocks_per_tile(job);
  };
  const auto [patches, is_narrow] = cached_search(p, gpu.multiprocessors, [&] {
    const FpropJob wide = best_job(false), narrow = best_job(true);
    return clocks(wide) < clocks(narrow) ? std::pair(wide.patches, false) : std::pair(narrow.patches, true);
  });
  return job_with(p, patches, is_narrow);
}

int64_t sm90_moment_parts(const Gpu& gpu, const Problem& p) { return plan(gpu, p).patches.count(); }

TensorMap w_map(const Gpu& gpu, const Problem& p) {
  const int inner = p.transposed_filters ? p.out_channels : p.in_channels;
  const int outer = p.transposed_filters ? p.in_channels : p.out_channels;
  return map_of(gpu, p, p.w, p.planes.taps,
                {.sizes = {inner, outer, p.cols.taps, p.rows.taps},
                 .strides = {p.w.image_stride, p.w.col_stride, p.w.row_stride},
                 .box_rows = 64,
                 .rounds_to_tf32 = true});
}

void sm90_fprop(const Gpu& gpu, const Problem& p) {
  const FpropJob job = plan(gpu, p);
  const FpropMaps maps{x_map(gpu, p, job.patches, job.halo()), w_map(gpu, p), y_map(gpu, p, job.patches)};
  with_tensor_core_type(p.dtype, [&]<typename T>(T) {
    const int bytes =
        job.is_narrow ? sizeof(typename Fprop<T, true>::Pipeline) : sizeof(typename Fprop<T, false>::Pipeline);
    launch(job.is_narrow ? sm90_fprop_kernel<T, true> : sm90_fprop_kernel<T, false>, gpu,
           {.blocks = smaller(job.items, gpu.multiprocessors / job.cluster() * job.cluster()),
            .threads = kFpropThreads,
            .shared_bytes = bytes,
            .cluster = job.cluster(),
            .starts_early = true},
           job, maps);
  });
}

}  // namespace

Launchers sm90_launchers() { return {sm90_moment_parts, sm90_fprop, sm90_wgrad_splits, sm90_wgrad}; }

}  // namespace fastops::conv
