// The product of the output layer, with an epilogue that exponentiates each logit while it is still a float32 register.
//
// It runs on the GEMM's ping-pong mainloop, so one warpgroup's exponentials hide under the other's wgmmas. Bound by the
// tensor cores: 2 * tokens * width * classes operations.
#include "linear_loss/exponentials.h"

#include "common/reduce.cuh"
#include "gemm/sm90.cuh"
#include "linear_loss/token.cuh"

namespace fastops::linear_loss {

using Operands = gemm::TmaOperands<bf16, kTile>;
using Mainloop = gemm::Sm90<Operands>;
using Port = Mainloop::Port;
constexpr int kValues = kTileClasses / 2;
constexpr float kNoPowerBelow = -200;  // It stands in for -inf, which times a power of zero would be NaN.

struct ExponentialParams {
  Block block;
  SoftCap<float> cap;
  float scale;
  TileTotals* totals;
  TileMoments* moments;
  int tiles;
  const int* only_if;
};

// What the epilogue does beyond cross-entropy. The last two scale the logits.
enum class Extra { none, moments, entropy_gradient };

struct TokenTerms {
  float reference, scale, slope;
  int target_col;  // in the tile, or -1
};

// Each lane fetches for one of the 32 tokens in a warp's two strips, so that a tile waits for memory only once.
template <Extra kExtra>
FASTOPS_DEVICE TokenTerms fetch_terms(const ExponentialParams& p, const gemm::Strips& at) {
  const Block& block = p.block;
  const int lane = threadIdx.x % kWarpSize;
  const int64_t token = smaller(at.row + lane / 16 * at.row_step + lane % 16, block.tokens - 1);
  const Summary<float> summary = block.summaries.as<Summary<float>>()[token];
  const uint64_t col = read_index(block.target, token) - block.first_class - at.col;
  TokenTerms terms{summary.reference, p.totals ? 1 : times_upstream(summary.per_power, block.upstream, token), 0,
                   col < kTileClasses ? int(col) : -1};
  if constexpr (kExtra == Extra::entropy_gradient) {
    const GradientTerms<float> entropy = entropy_terms(block, summary, token);
    terms.scale += entropy.constant, terms.slope = entropy.slope;
  }
  return terms;
}

// Sets the targets, and the columns past the last class, to -inf. Few strips have either.
FASTOPS_DEVICE void mask_strip(float (&z)[kValues], const int (&target_cols)[2], int cols) {
  if (!__ballot_sync(kAllLanes, cols < kTileClasses || target_cols[0] >= 0 || target_cols[1] >= 0)) return;
  FASTOPS_UNROLL
  for (int i = 0; i < kValues; ++i) {
    // The lane's share of the column moves to the other side, which leaves comparisons with constants.
    const int col = i / 4 * 8 + i % 2, lane_col = accumulator_col(0);
    if (col >= cols - lane_col || col == target_cols[i / 2 % 2] - lane_col) z[i] = -kInfinity<float>;
  }
}

// A warp's strip of 16 tokens from `row` on, whose terms are in the lanes from `first_lane` on. A thread has values of
// two of them.
template <bool kCapped, Extra kExtra>
FASTOPS_DEVICE void exponentiate_strip(float (&z)[kValues], const ExponentialParams& p, const TokenTerms& terms,
                                       int first_lane, Port& port, int row, int col) {
  const Block& block = p.block;
  float references[2], scales[2], slopes[2];
  int target_cols[2];
  FASTOPS_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int lane = first_lane + accumulator_row(2 * half);
    references[half] = __shfl_sync(kAllLanes, terms.reference, lane);
    scales[half] = kExtra == Extra::moments ? 1 : __shfl_sync(kAllLanes, terms.scale, lane);
    if (kExtra == Extra::entropy_gradient) slopes[half] = __shfl_sync(kAllLanes, terms.slope, lane);
    target_cols[half] = __shfl_sync(kAllLanes, terms.target_col, lane);
  }
  if (kExtra != Extra::none && p.scale != 1) {
    FASTOPS_UNROLL
    for (int i = 0; i < kValues; ++i) z[i] *= p.scale;
  }
  // The second test always holds. It makes the compiler update the accumulators in place.
  if (kCapped && p.cap.limit > 0) {
    FASTOPS_UNROLL
    for (int i = 0; i < kValues; ++i) z[i] = p.cap(z[i]);
  }
  mask_strip(z, target_cols, int(block.classes) - col);

  // The results go straight to the staging panels: there are no registers for a second copy of the strip.
  float largest[2] = {-kInfinity<float>, -kInfinity<float>}, others[2] = {};
  Moments<float> moments[2];
  static_for<kTileClasses / kPanelCols>([&](auto panel) FASTOPS_INLINE {
    gemm::StagingPanel& staging = port.buffers[port.next_set];
    port.next_set = (port.next_set + 1) % Port::kBuffers;
    port.reclaim<Port::kBuffers - 1>();
    FASTOPS_UNROLL
    for (int c = 0; c < kPanelCols; c += 16) {
      const auto grad_logits = Vec<float, 8>::from([&](int i) {
        const int half = i / 2 % 2;
        const float logit = z[(panel * kPanelCols + c) / 2 + i], distance = logit - references[half];
        const float power = fast_exp(distance);
        float scale = scales[half];
        if constexpr (kExtra == Extra::entropy_gradient) {
          scale += slopes[half] * fmax(distance, kNoPowerBelow);
        } else {
          largest[half] = fmax(largest[half], logit);
          others[half] += power;
        }
        if constexpr (kExtra == Extra::moments) moments[half].add(logit, distance, power);
        return power * scale * (kCapped ? p.cap.derivative(logit) : 1);
      });
      Port::put(staging, pack<bf16>(grad_logits).words, c);
    }
    port.publish();
    if (col + panel * kPanelCols < block.kept_classes)
      ptx::tma_store_once(*port.maps, {col + panel * kPanelCols, row, 0, 0}, &staging);
    port.commit();
  });
  if constexpr (kExtra == Extra::entropy_gradient) return;
  FASTOPS_UNROLL
  for (int half = 0; half < 2; ++half) {
    const TileTotals totals{reduce_lanes<Max>(largest[half], 4), reduce_lanes<Sum>(others[half], 4)};
    const int64_t token = row + accumulator_row(2 * half);
    if (p.totals && threadIdx.x % 4 == 0 && token < block.tokens)
      p.totals[token * p.tiles + col / kTileClasses] = totals;
    if constexpr (kExtra == Extra::moments) {
      const auto [weighted, squares, logits] = moments[half];
      const TileMoments sums{reduce_lanes<Sum>(weighted, 4), reduce_lanes<Sum>(squares, 4),
                             reduce_lanes<Sum>(logits, 4)};
      if (threadIdx.x % 4 == 0 && token < block.tokens) p.moments[token * p.tiles + col / kTileClasses] = sums;
    }
  }
}

template <bool kCapped, Extra kExtra>
__global__ void __launch_bounds__(Mainloop::kThreads, 1)
    exponentials_kernel(const __grid_constant__ gemm::Job job, const __grid_constant__ Operands operands,
                        const __grid_constant__ gemm::OutputMaps outputs, const __grid_constant__ ExponentialParams p) {
  if constexpr (ptx::kHasSm90) {
    if (p.only_if) {
      ptx::await_previous_kernel();
      if (!*p.only_if) return;
    }
    Mainloop::run(job, operands, outputs, [&](auto& strips, const gemm::Strips& at, Port& port) FASTOPS_INLINE {
      const TokenTerms terms = fetch_terms<kExtra>(p, at);
      static_for<Mainloop::kStrips>([&](auto strip) FASTOPS_INLINE {
        const int row = at.row + strip * at.row_step;
        if (row < job.p.m) exponentiate_strip<kCapped, kExtra>(strips[strip], p, terms, 16 * strip, port, row, at.col);
      });
    });
  }
}

template <bool kCapped>
auto kernel_for(const Block& block) {
  if (!block.statistics) return exponentials_kernel<kCapped, Extra::none>;
  return block.losses ? exponentials_kernel<kCapped, Extra::moments>
                      : exponentials_kernel<kCapped, Extra::entropy_gradient>;
}

void exponentiate_product(const Gpu& gpu, const Block& block, const gemm::Problem& product, TileTotals* totals,
                          TileMoments* moments, const int* only_if) {
  const gemm::Plan plan{.tile = kTile, .cluster = block.tokens > Mainloop::kM ? 2 : 1};
  gemm::Job job{product, gemm::DenseScheduler(product, plan), bool(block.grad_logits)};
  job.p.epilogue.outputs[0] = block.grad_logits.data;
  job.p.epilogue.stride = block.stride;
  gemm::Job stored = job;
  stored.p.n = block.kept_classes;
  launch(block.options.softcap > 0 ? kernel_for<true>(block) : kernel_for<false>(block), gpu,
         Mainloop::launch_shape(gpu, job.scheduler), job, Operands(gpu, job.p), gemm::OutputMaps(gpu, stored),
         ExponentialParams{block, SoftCap<float>(block.options.softcap), float(block.options.scale), totals, moments,
                           int(job.scheduler.columns), only_if});
}

}  // namespace fastops::linear_loss
