// wgrad in TF32, whose operands wgmma takes from shared memory only with the depth contiguous.
//
// So x goes through registers, where any layout will do: each of eight consumer warps takes one column. y is turned in
// place, by the producer's three spare warps. Both sides take the pixels of a k-step in the order 0, 2, 4, 6, 1, 3, 5,
// 7, which keeps their loads free of bank conflicts.
#include "conv/sm90_wgrad.cuh"

namespace fastops::conv {

template <int kFilters, typename Tile = WgradTile<float, kFilters>>
class Tf32Wgrad : Tile {
  using Stage = typename Tile::Stage;
  using Quad = Packed<uint32_t, 4>;
  using Tile::job_, Tile::p_, Tile::split_;
  static constexpr int kTurningWarps = 3;

 public:
  static constexpr int kThreads = 3 * kWarpgroupSize;
  // Its staging is a barrier for each stage, which says that y has been turned.
  using Pipeline = WgmmaPipeline<Stage, Tile::kStages, ptx::Mbarrier[Tile::kStages]>;
  using Tile::Tile;

  FASTOPS_DEVICE void run(const WgradMaps& maps) const {
    const int warp = warp_index(), consumer_warps = round_up(this->box_count(), 4);
    if (threadIdx.x == 0) {
      ptx::prefetch(maps.x), ptx::prefetch(maps.y);
      for (ptx::Mbarrier& turned : dynamic_shared<Pipeline>()->staging) turned.init(kTurningWarps * kWarpSize);
    }
    Pipeline& pipeline = Pipeline::start(consumer_warps, job_.cluster());
    ptx::await_previous_kernel();
    if (warp >= 8) {
      ptx::shrink_registers<104>();
      if (warp > 8) return turn_panels(pipeline, warp - 9);
      if (ptx::elect_one()) this->produce(pipeline, maps);
    } else if (warp < consumer_warps) {
      ptx::grow_registers<200>();
      float results[2][kFilters / 2] = {};
      multiply(results, pipeline, warp);
      store(results, warp);
    }
  }

 private:
  // Four floats of a panel's row, under TMA's swizzle.
  static FASTOPS_DEVICE uint32_t* quad_at(char* panel, int row, int quad) {
    return reinterpret_cast<uint32_t*>(panel + row * kPanelRowBytes + 16 * (quad ^ row % 8));
  }

  // The pixel at a place in the depth.
  static constexpr int pixel_at(int quad, int i) { return quad / 2 * 8 + 2 * i + quad % 2; }

  // A lane turns two blocks of 4 by 4.
  FASTOPS_DEVICE void turn_panels(Pipeline& pipeline, int first_panel) const {
    const int lane = threadIdx.x % kWarpSize, filters = lane % 8;
    const auto pixels = [&](int block) { return filters / 2 ^ (lane / 8 + 4 * block); };
    typename Pipeline::Cursor cursor;
#pragma unroll 1
    for (int step = 0; step < split_.count; ++step, cursor.advance()) {
      pipeline.ring.await(cursor);
#pragma unroll 1
      for (int index = first_panel; index < this->y_panels_; index += kTurningWarps) {
        char* panel = pipeline.stages[cursor.stage].y[index];
        Quad rows[2][4];
        each_index<8>([&](int i) {
          rows[i / 4][i % 4] = load_aligned<4>(quad_at(panel, pixel_at(pixels(i / 4), i % 4), filters));
        });
        __syncwarp();
        each_index<8>([&](int i) {
          const auto word = [&](int row) { return rows[i / 4][row].words[i % 4]; };
          store_aligned(quad_at(panel, 4 * filters + i % 4, pixels(i / 4)), Quad{word(0), word(1), word(2), word(3)});
        });
      }
      ptx::publish_shared_writes();
      pipeline.staging[cursor.stage].arrive();
    }
  }

  // A lane's four channels are its two rows in each of two strips. While one consumer loads, the other multiplies.
  FASTOPS_DEVICE void multiply(float (&results)[2][kFilters / 2], Pipeline& pipeline, int warp) const {
    const int lane = threadIdx.x % kWarpSize, cluster = job_.cluster();
    typename Pipeline::Cursor cursor;
    int step = 0;
#pragma unroll 1
    do {
      Stage& stage = pipeline.stages[cursor.stage];
      pipeline.ring.await(cursor);
      uint32_t x[32];  // [k-step][strip][register]
      each_index<8>([&](int quad) {
        const Quad channels = load_aligned<4>(quad_at(stage.x[warp], pixel_at(quad, lane % 4), lane / 4));
        each_index<4>([&](int i) { x[quad / 2 * 8 + i / 2 * 4 + quad % 2 * 2 + i % 2] = channels.words[i]; });
      });
      pipeline.staging[cursor.stage].wait(cursor.parity);
      const PanelDescriptor<false> y(stage.y);
      ptx::pin(x), ptx::pin(results[0]), ptx::pin(results[1]);
      ptx::wgmma_begin();
      each_index<8>([&](int i) FASTOPS_INLINE {
        ptx::wgmma_from_registers<float, kFilters, false>(results[i % 2], x + 4 * i, y.at(i / 2));
      });
      ptx::wgmma_commit();
      ptx::wgmma_await<0>();
      ptx::pin(results[0]), ptx::pin(results[1]);
      pipeline.ring.release(cursor.stage, cluster);
      cursor.advance();
    } while (++step < split_.count);
  }

  FASTOPS_DEVICE void store(const float (&results)[2][kFilters / 2], int warp) const {
    const auto place = this->column(warp);
    const int channel = 4 * accumulator_row(0), filters = p_.out_channels - this->first_filter_;
    if (place.plane >= p_.planes.taps || place.channel + channel >= p_.in_channels) return;
    float* out = this->results_of(place, 0) + channel;
    each_index<kFilters / 4>([&](int pair) FASTOPS_INLINE {
      const int i = pair / 2 * 4 + pair % 2, filter = accumulator_col(i);
      if (filter >= filters) return;
      store_aligned(out + int64_t{filter} * p_.filter_size(),
                    Packed<float, 4>{results[0][i], results[0][i + 2], results[1][i], results[1][i + 2]});
    });
  }
};

template <int kFilters>
__global__ void __launch_bounds__(Tf32Wgrad<kFilters>::kThreads, 1)
    sm90_tf32_wgrad_kernel(const __grid_constant__ WgradJob job, const __grid_constant__ WgradMaps maps) {
  if constexpr (ptx::kHasSm90 && kFilters > 0) Tf32Wgrad<kFilters>(job).run(maps);
}

void launch_tf32_wgrad(const Gpu& gpu, const WgradJob& job, const WgradMaps& maps) {
  const auto run = [&]<int kFilters>(Constant<kFilters>) {
    launch(sm90_tf32_wgrad_kernel<kFilters>, gpu, wgrad_shape<Tf32Wgrad<kFilters>>(job), job, maps);
  };
  job.filters_per_tile() == 64 ? run(Constant<64>{}) : run(Constant<128>{});
}

}  // namespace fastops::conv
