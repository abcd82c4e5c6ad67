// The softmax of a thread's two rows, a block of keys at a time.
#pragma once

#include "attention/scores.cuh"

namespace fastops::attention {

// Takes raw dot products, with the scale folded into the exponent; or, if kLogits, finished logits.
//
// Weights are relative to a reference, which follows the maximum only once that is 2^8 times ahead. The result is the
// same, and after the first blocks the output is seldom rescaled.
template <bool kLogits>
struct OnlineSoftmax {
  Vec<float, 2> reference = {-kInfinity<float>, -kInfinity<float>};
  Vec<float, 2> total = {};  // this thread's share: lanes are added up only at the end

  // Turns scores into weights. Returns the factors that bring earlier sums to the new reference.
  template <int N>
  FASTOPS_DEVICE Vec<float, 2> step(float (&scores)[N], const Params& p) {
    const float to_log2 = kLogits ? float(kLog2e) : p.factors.scale_log2;
    float peaks[4] = {scores[0], scores[1], scores[2], scores[3]};
    each_index<N - 4>([&](int i) { peaks[i % 4] = fmaxf(peaks[i % 4], scores[i + 4]); });
    const auto decay = Vec<float, 2>::from([&](int half) {
      const float peak = reduce_lanes<Max>(fmaxf(peaks[2 * half], peaks[2 * half + 1]), 4);
      const float lead = (peak - reference[half]) * to_log2;
      if (lead > 8) reference[half] = peak;
      return lead > 8 ? ptx::exp2_approx(-lead) : 1;
    });
    total *= decay;
    const auto shift = reference.map([](float value) { return finite_or_zero(value); });
    each_index<N>([&](int i) {
      // A bias may be as low as the lowest float, so logits are shifted before they are scaled.
      const float mine = shift[half_of(i)];
      scores[i] = ptx::exp2_approx(kLogits ? (scores[i] - mine) * to_log2 : scores[i] * to_log2 - mine * to_log2);
      total[half_of(i)] += scores[i];
    });
    return decay;
  }

  // Calls save(row, lse) in one lane for each row, and returns the factors that normalise the output.
  template <typename Save>
  FASTOPS_DEVICE Vec<float, 2> finish(const Params& p, Save&& save) const {
    return Vec<float, 2>::from([&](int half) {
      const float sum = reduce_lanes<Sum>(total[half], 4);
      if (threadIdx.x % 4 == 0)
        save(accumulator_row(2 * half), reference[half] * (kLogits ? 1 : p.factors.scale) + logf(sum));
      return sum == 0 ? 0 : fast_reciprocal(sum) * (kLogits ? p.factors.keep : 1);
    });
  }

  // The same for the strip of a tile from query `first` on.
  FASTOPS_DEVICE Vec<float, 2> finish(const Params& p, const Tile& tile, int first) const {
    float* lse = static_cast<float*>(p.lse) + p.lse_offset(tile, tile.head) + first;
    const int rows = tile.mask.queries - first;
    return finish(p, [&](int row, float value) {
      if (row < rows) lse[row] = value;
    });
  }
};

template <int N>
FASTOPS_DEVICE void rescale(float (&out)[N], Vec<float, 2> decay) {
  if (!__any_sync(kAllLanes, decay[0] != 1 || decay[1] != 1)) return;
  each_index<N>([&](int i) { out[i] *= decay[half_of(i)]; });
}

}  // namespace fastops::attention
