// The correlation on Hopper: persistent, warp-specialised, on TMA and wgmma.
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

struct CorrelateJob {
  Problem p;
  Patches patches;
  bool is_narrow;
  int channel_tiles;
  int64_t items;
  int taps_per_stage = 1;  // vertical ones
  Sharing sharing = Sharing::none;

  constexpr int cluster() const { return sharing == Sharing::none ? 1 : 2; }
  // A step is one tap and 64 input channels.
  constexpr int steps() const { return p.taps() * ceil_div(p.in_channels, kPanelCols); }
  constexpr int halo() const { return (taps_per_stage - 1) * larger(p.rows.dilation, -p.rows.dilation); }
  // The rows of the halo that lie above a stage's first tap.
  constexpr int lead() const { return p.rows.dilation < 0 ? halo() : 0; }
  constexpr int patch_bytes() const { return (kPatchPixels + halo() * patches.row_pitch()) * kPanelRowBytes; }
};

struct CorrelateMaps {
  TensorMap x, w, y;
};

constexpr int kNarrowPatchBytes = 320 * kPanelRowBytes, kMostTapsPerStage = 3;
constexpr int kLongestHaloDilation = 8;  // Beyond it no halo fits.

template <typename T, bool kNarrow>
struct Correlate {
  static constexpr int kChannels = kNarrow ? 64 : 128, kStages = kNarrow ? 3 : 4;

  struct Stage {
    char x[kNarrow ? kNarrowPatchBytes : kPatchPixels * kPanelRowBytes];
    char w[kNarrow ? kMostTapsPerStage : 2][kSquarePanelBytes];  // for each tap, or for each consumer
  };
  struct Shared {
    Stage stages[kStages];
    typename PatchWriter<T>::Panels staging[2];
    Ring<kStages> ring;
    ptx::Mbarrier turn[2];
  };
  using Cursor = RingCursor<kStages>;
  static_assert(sizeof(Shared) <= 227 * 1024);

  // The tiles of one patch run side by side, and share it in L2.
  template <typename Visit>
  static FASTOPS_DEVICE void each_tile(const CorrelateJob& job, Visit&& visit) {
    for (uint32_t item = blockIdx.x; item < uint32_t(job.items); item += gridDim.x) {
      visit(item / job.channel_tiles, int(item % job.channel_tiles) * kChannels);
    }
  }

  static FASTOPS_DEVICE void produce(Shared& shared, const CorrelateJob& job, const CorrelateMaps& maps) {
    const Problem& p = job.p;
    const int panels = kNarrow ? job.taps_per_stage : 2, bytes = job.patch_bytes() + panels * kSquarePanelBytes;
    Cursor cursor;
    each_tile(job, [&](uint32_t patch, int first_filter) FASTOPS_INLINE {
      const Pixel corner = job.patches.corner(patch);
#pragma unroll 1
      for (int r = 0; r < p.rows.taps; r += job.taps_per_stage) {
#pragma unroll 1
        for (int s = 0; s < p.cols.taps; ++s) {
          const Pixel source{corner.image, p.rows.at(corner.row, r) - job.lead(), p.cols.at(corner.col, s)};
#pragma unroll 1
          for (int channel = 0; channel < p.in_channels; channel += kPanelCols, cursor.advance()) {
            Stage& stage = shared.stages[cursor.stage];
            ptx::Mbarrier& full = shared.ring.acquire(cursor, bytes);
            load_box(job.sharing == Sharing::x, cursor.stage, stage.x, maps.x, coordinates(channel, source), full);
#pragma unroll 1
            for (int i = 0; i < panels; ++i) {
              const int filter = first_filter + (kNarrow ? 0 : 64 * i), row = r + (kNarrow ? i : 0);
              const int inner = p.transposed_filters ? filter : channel;
              const int outer = p.transposed_filters ? channel : filter;
              load_box(job.sharing == Sharing::w, i, stage.w[i], maps.w, {inner, outer, s, row}, full);
            }
          }
        }
      }
    });
    if (job.cluster() > 1) shared.ring.drain(cursor);
  }

  template <bool kTransposed>
  static FASTOPS_DEVICE void multiply(PatchResults& results, Shared& shared, Cursor& cursor, const CorrelateJob& job,
                                      int steps, int consumer) {
    const int row_bytes = job.patches.row_pitch() * kPanelRowBytes;
    int step = 0, tap = 0;
#pragma unroll 1
    do {
      const Stage& stage = shared.stages[cursor.stage];
      const PanelDescriptor<kTransposed> w(stage.w[kNarrow ? tap : consumer]);
      const PanelDescriptor<false> x(stage.x + (kNarrow ? (job.lead() + tap * job.p.rows.dilation) * row_bytes : 0));
      if (tap == 0) shared.ring.await(cursor);
      ptx::wgmma_begin();
      FASTOPS_UNROLL
      for (int k = 0; k < 4; ++k)
        ptx::wgmma<T, kPatchPixels, kTransposed, false>(results, w.at(k), x.at(k), k > 0 || step > 0);
      ptx::wgmma_commit();
      ptx::wgmma_await<1>();
      if (tap == 0 && step > 0) shared.ring.release(cursor.previous_stage(), job.cluster());
      if (!kNarrow || ++tap == job.taps_per_stage) tap = 0, cursor.advance();
    } while (++step < steps);
    if (kNarrow && threadIdx.x % kWarpSize == 0) shared.turn[consumer ^ 1].arrive();
    ptx::wgmma_await<0>();
    ptx::pin(results);
    shared.ring.release(cursor.previous_stage(), job.cluster());
  }

  static FASTOPS_DEVICE void consume(Shared& shared, const CorrelateJob& job, const CorrelateMaps& maps, int consumer) {
    const Problem& p = job.p;
    const PatchWriter<T> writer(p, job.patches, maps.y, shared.staging[consumer], 1 + consumer);
    const int steps = job.steps();
    Cursor cursor;
    int tiles_seen = 0;
    each_tile(job, [&](uint32_t patch, int first_filter) FASTOPS_INLINE {
      const int tile = tiles_seen++;
      if (kNarrow && tile % 2 != consumer) return cursor.skip(steps / job.taps_per_stage);
      if (kNarrow && tile > 0) shared.turn[consumer].wait((tile - 1) / 2 % 2);
      PatchResults results;
      if (p.transposed_filters) {
        multiply<true>(results, shared, cursor, job, steps, consumer);
      } else {
        multiply<false>(results, shared, cursor, job, steps, consumer);
      }
      if (!kNarrow) first_filter += 64 * consumer;
      if (first_filter < p.out_channels) writer.write(results, patch, first_filter);
    });
    writer.finish();
  }

  static FASTOPS_DEVICE void run(const CorrelateJob& job, const CorrelateMaps& maps) {
    auto& shared = *dynamic_shared<Shared>();
    const int warp = warp_index();
    if (threadIdx.x == 0) {
      ptx::prefetch(maps.x), ptx::prefetch(maps.w), ptx::prefetch(maps.y);
      shared.ring.init((kNarrow ? 4 : 8) * job.cluster());
      shared.turn[0].init(4), shared.turn[1].init(4);
      ptx::publish_barriers();
    }
    __syncthreads();
    if (job.cluster() > 1) ptx::sync_cluster();
    ptx::await_previous_kernel();
    if (warp >= 8) {
      ptx::shrink_registers<56>();
      if (warp == 8 && ptx::elect_one()) produce(shared, job, maps);
    } else {
      ptx::grow_registers<224>();
      consume(shared, job, maps, warp / 4);
    }
  }
};

constexpr int kCorrelateThreads = 3 * kWarpgroupSize;

template <typename T, bool kNarrow>
__global__ void __launch_bounds__(kCorrelateThreads, 1)
    sm90_correlate_kernel(const __grid_constant__ CorrelateJob job, const __grid_constant__ CorrelateMaps maps) {
  if constexpr (ptx::kHasSm90 && is_half<T>) Correlate<T, kNarrow>::run(job, maps);
}

namespace {

CorrelateJob job_with(const Problem& p, const Patches& patches, bool is_narrow) {
  const int channel_tiles = ceil_div(p.out_channels, is_narrow ? 64 : 128);
  CorrelateJob job{p, patches, is_narrow, channel_tiles, patches.count() * channel_tiles};
  if (channel_tiles % 2 == 0) job.sharing = Sharing::x;
  if (channel_tiles == 1 && job.items % 2 == 0 && p.taps() > 1) job.sharing = Sharing::w;
  if (is_narrow && can_slide(p, patches) && std::abs(p.rows.dilation) <= kLongestHaloDilation) {
    job.taps_per_stage = kMostTapsPerStage;
    while (p.rows.taps % job.taps_per_stage != 0 || job.patch_bytes() > kNarrowPatchBytes) --job.taps_per_stage;
  }
  return job;
}

double clocks_per_tile(const CorrelateJob& job) {
  constexpr double kEpilogueClocks = 2500;
  const int panels = job.is_narrow ? 1 : 2;
  const double x = double(job.patch_bytes()) / job.taps_per_stage, w = panels * kSquarePanelBytes;
  const double shared = job.sharing == Sharing::x ? x : job.sharing == Sharing::w ? w : 0;
  const double mainloop = job.steps() * clocks_for(512 * panels, x + w - shared, shared);
  return job.is_narrow ? larger(mainloop, (mainloop + kEpilogueClocks) / 2) : mainloop + kEpilogueClocks;
}

CorrelateJob plan(const Gpu& gpu, const Problem& p) {
  const auto best_job = [&](bool is_narrow) {
    const auto cost = [&](const Patches& shape) {
      return fits_box(p, shape) ? clocks_per_tile(job_with(p, shape, is_narrow)) : kUnusable;
    };
    return job_with(p, choose_patches(p, kPatchPixels, cost), is_narrow);
  };
  const auto clocks = [&](const CorrelateJob& job) {
    return ceil_div(checked_tiles(job.items), gpu.multiprocessors) * clocks_per_tile(job);
  };
  const CorrelateJob wide = best_job(false), narrow = best_job(true);
  return clocks(wide) < clocks(narrow) ? wide : narrow;
}

int64_t sm90_moment_parts(const Gpu& gpu, const Problem& p) { return plan(gpu, p).patches.count(); }

TensorMap w_map(const Gpu& gpu, const Problem& p) {
  const int inner = p.transposed_filters ? p.out_channels : p.in_channels;
  const int outer = p.transposed_filters ? p.in_channels : p.out_channels;
  return make_tensor_map(gpu, {.data = p.w.data,
                               .sizes = {inner, outer, p.cols.taps, p.rows.taps},
                               .strides = {p.w.image_stride, p.w.col_stride, p.w.row_stride},
                               .box_rows = 64});
}

void sm90_correlate(const Gpu& gpu, const Problem& p) {
  const CorrelateJob job = plan(gpu, p);
  const CorrelateMaps maps{x_map(gpu, p, job.patches, job.halo()), w_map(gpu, p), y_map(gpu, p, job.patches)};
  with_half_type(p.dtype, [&]<typename T>(T) {
    const int bytes =
        job.is_narrow ? sizeof(typename Correlate<T, true>::Shared) : sizeof(typename Correlate<T, false>::Shared);
    launch(job.is_narrow ? sm90_correlate_kernel<T, true> : sm90_correlate_kernel<T, false>, gpu,
           {.blocks = smaller(job.items, gpu.multiprocessors / job.cluster() * job.cluster()),
            .threads = kCorrelateThreads,
            .shared_bytes = bytes,
            .cluster = job.cluster(),
            .starts_early = true},
           job, maps);
  });
}

}  // namespace

Launchers sm90_launchers() {
  return {sm90_moment_parts, sm90_correlate, sm90_weight_gradient_splits, sm90_weight_gradient};
}

}  // namespace fastops::conv
