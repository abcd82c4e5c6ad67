// FP8 operands for the Hopper GEMM. Bound by the tensor cores: 2 * m * n * k operations, at twice the 16-bit rate.
#pragma once

#include "common/ptx/quantize.cuh"
#include "float8/epilogue.cuh"
#include "gemm/sm90.cuh"

namespace fastops::float8 {

// wgmma truncates its sum to about 14 bits, so a long one shrinks and loses its small terms. Promotion moves the top 16
// bits of each total out of the accumulators, and leaves them the exact remainder, which is small. A second set of
// float32 accumulators would fit only a tile of half the size.
template <int kValues>
struct Promoted {
  uint32_t tops[kValues / 2] = {};

  FASTOPS_DEVICE float top(int i) const {
    return __uint_as_float(i % 2 ? tops[i / 2] & 0xffff0000 : tops[i / 2] << 16);
  }

  FASTOPS_DEVICE void add_to(float (&accumulators)[kValues]) const {
    each_index<kValues>([&](int i) { accumulators[i] += top(i); });
  }

  FASTOPS_DEVICE void take_from(float (&totals)[kValues]) {
    each_index<kValues / 2>([&](int pair) {
      tops[pair] = ptx::permute_bytes(__float_as_uint(totals[2 * pair]), __float_as_uint(totals[2 * pair + 1]), 0x7632);
      totals[2 * pair] -= top(2 * pair), totals[2 * pair + 1] -= top(2 * pair + 1);
    });
    ptx::pin(totals), ptx::pin(tops);
  }
};

template <typename T, gemm::TileName kName>
class Operands : public gemm::TmaOperands<T, kName> {
  using Base = gemm::TmaOperands<T, kName>;
  static constexpr int kN = tile_shape(kName).n;
  static constexpr bool kCanPromote = !tile_shape(kName).ping_pong;

 public:
  using Stage = typename Base::Stage;
  Scaling scaling;

  Operands(const Gpu& gpu, const gemm::Job& job, const Scaling& scaling)
      : Base(gpu, job.p),
        scaling(scaling),
        float8_stages_(job.p.extension ? job.p.extension->first_k / 64 : job.scheduler.k_stages) {}

  // A split of k has at least one FP8 stage.
  template <typename Consumer, int kStrips>
  FASTOPS_DEVICE void multiply(float (&accumulators)[kStrips][kN / 2], Consumer& consumer, const gemm::Problem& p,
                               const gemm::Work& work, int first_strip) const {
    const int second_stages = larger(work.k_end - float8_stages_, 0), stages = work.stages() - second_stages;
    const auto run = [&](int steps, MainloopPart part) FASTOPS_INLINE {
      const auto issue = [&](const Stage& stage, int, bool accumulate) FASTOPS_INLINE {
        const PanelDescriptor<false> a(stage.a + first_strip * kSquarePanelBytes), b(stage.b);
        each_index<4 * kStrips>([&](int i) FASTOPS_INLINE {
          const int k = i / kStrips, s = i % kStrips;
          ptx::wgmma_e4m3<kN>(accumulators[s], a.at(k, s), b.at(k), k > 0 || accumulate || !part.starts);
        });
      };
      consumer.multiply(accumulators, steps, issue, 1, part);
    };

    if constexpr (kCanPromote) {
      Promoted<kN / 2> promoted;
      const int interval = scaling.promotion_stages ? scaling.promotion_stages : 2 * stages;
      // The consumers promote in turn, so that the other has the tensor cores meanwhile.
      int done = 0, next = consumer.index ? larger(interval / 2, 1) : interval;
#pragma unroll 1
      while (true) {
        run(smaller(next, stages) - done, {.starts = done == 0});
        if (done > 0) promoted.add_to(accumulators[0]);
        if (next >= stages) break;
        promoted.take_from(accumulators[0]);
        done = next, next += interval;
      }
    } else {
      run(stages, {.ends = second_stages == 0});
    }

    const int warp = threadIdx.x / kWarpSize % 4;
    apply_scales(accumulators, scaling, p, {work.matrix, work.m + 64 * first_strip + 16 * warp, work.n, 64});
    if (second_stages == 0) return;
    each_index<kStrips>([&](int s) { ptx::pin(accumulators[s]); });
    const auto issue = [&](const Stage& stage, int, bool) FASTOPS_INLINE {
      Base::template multiply_stage<false, false>(accumulators, stage, first_strip, true);
    };
    consumer.multiply(accumulators, second_stages, issue, 1, {.starts = false});
  }

 private:
  int float8_stages_;
};

template <typename T, gemm::TileName kName>
__global__ void __launch_bounds__(gemm::Sm90<Operands<T, kName>>::kThreadBound, 1)
    float8_sm90_kernel(const __grid_constant__ gemm::Job job, const __grid_constant__ Operands<T, kName> operands,
                       const __grid_constant__ gemm::OutputMaps outputs) {
  if constexpr (ptx::kHasSm90 && sizeof(T) > 0) {  // Only a test that depends on T discards the body.
    gemm::Sm90<Operands<T, kName>>::run(job, operands, outputs,
                                        [&](auto& accumulators, const gemm::Strips& at, auto& port) FASTOPS_INLINE {
                                          finish_strips<T, kName>(accumulators, operands.scaling, job.p, at, port);
                                        });
  }
}

template <typename T, gemm::TileName kName>
void launch_sm90(const Gpu& gpu, gemm::Job job, const Scaling& scaling) {
  if (job.has_aligned_rows) gemm::leave_accumulation_to_stores(job.p.epilogue, job.p.dtype);
  launch(float8_sm90_kernel<T, kName>, gpu, gemm::Sm90<Operands<T, kName>>::launch_shape(gpu, job.scheduler), job,
         Operands<T, kName>(gpu, job, scaling), gemm::OutputMaps(gpu, job));
}

}  // namespace fastops::float8
