// The softmax of a thread's two rows, a block of keys at a time.
#pragma once

#include "attention/scores.cuh"

namespace fastops::attention {

// Takes raw dot products, with the scale folded into the exponent; or, if kLogits, finished logits.
//
// Weights are relative to a reference, which follows the maximum only once that has grown 2^8 times. The result is the
// same, and after the first blocks the output is seldom rescaled.
template <typename T, bool kLogits>
struct OnlineSoftmax {
  // bfloat16 has the range for a reference 2^8 above the maximum. Signs alone then tell whether it still holds.
  static constexpr bool kChecksSigns = std::is_same_v<T, bf16> && !kLogits;
  static constexpr float kSlack = 8, kLn2 = std::numbers::ln2_v<float>;

  Vec<float, 2> reference = {-kInfinity<float>,
                             -kInfinity<float>};  // an exponent of 2 if kChecksSigns, or else a score
  Vec<float, 2> total = {};                       // this thread's share: lanes are added up only at the end

  // Turns scores into weights. Returns the factors that bring earlier sums to the new reference.
  template <int N>
  FASTOPS_DEVICE Vec<float, 2> step(float (&scores)[N], const Params& p) {
    const Vec<float, 2> decay = kChecksSigns ? to_exponents_by_signs(scores, p) : to_exponents_by_peaks(scores, p);
    total *= decay;
    each_index<N>([&](int i) { total[half_of(i)] += scores[i] = ptx::exp2_approx(scores[i]); });
    return decay;
  }

  // Calls save(row, lse) in one lane for each row, and returns the factors that normalise the output.
  template <typename Save>
  FASTOPS_DEVICE Vec<float, 2> finish(const Params& p, Save&& save) const {
    return Vec<float, 2>::from([&](int half) {
      const float sum = reduce_lanes<Sum>(total[half], 4);
      if (threadIdx.x % 4 == 0)
        save(accumulator_row(2 * half),
             (kChecksSigns ? (reference[half] + __log2f(sum)) * kLn2
                           : reference[half] * (kLogits ? 1 : p.factors.scale) + __log2f(sum) * kLn2));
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

 private:
  template <int N>
  static FASTOPS_DEVICE Vec<float, 2> peaks_of(const float (&scores)[N]) {
    float peaks[4] = {scores[0], scores[1], scores[2], scores[3]};
    each_index<N - 4>([&](int i) { peaks[i % 4] = fmaxf(peaks[i % 4], scores[i + 4]); });
    return Vec<float, 2>::from(
        [&](int half) { return reduce_lanes<Max>(fmaxf(peaks[2 * half], peaks[2 * half + 1]), 4); });
  }

  FASTOPS_DEVICE Vec<float, 2> shift() const {
    return reference.map([](float value) { return finite_or_zero(value); });
  }

  template <int N>
  FASTOPS_DEVICE Vec<float, 2> to_exponents_by_peaks(float (&scores)[N], const Params& p) {
    const float to_log2 = kLogits ? float(kLog2e) : p.factors.scale_log2;
    const Vec<float, 2> peaks = peaks_of(scores);
    const auto decay = Vec<float, 2>::from([&](int half) {
      const float lead = (peaks[half] - reference[half]) * to_log2;
      if (lead > kSlack) reference[half] = peaks[half];
      return lead > kSlack ? ptx::exp2_approx(-lead) : 1;
    });
    const Vec<float, 2> by = shift();
    each_index<N>([&](int i) {
      // A bias may be as low as the lowest float, so logits are shifted before they are scaled.
      const float mine = by[half_of(i)];
      scores[i] = kLogits ? (scores[i] - mine) * to_log2 : scores[i] * to_log2 - mine * to_log2;
    });
    return decay;
  }

  template <int N>
  FASTOPS_DEVICE Vec<float, 2> to_exponents_by_signs(float (&scores)[N], const Params& p) {
    Vec<float, 2> decay = {1, 1};
    const auto follow = [&](const Vec<float, 2>& peaks) {
      each_index<2>([&](int half) {
        if (peaks[half] <= reference[half]) return;
        decay[half] = ptx::exp2_approx(reference[half] - (peaks[half] + kSlack));
        reference[half] = peaks[half] + kSlack;
      });
    };
    // A reference that is unset or far below zero would round away the scores that overtake it, so it moves first.
    const bool is_distant = __any_sync(kAllLanes, fminf(reference[0], reference[1]) < -1024);
    if (is_distant) follow(peaks_of(scores) * p.factors.scale_log2);
    const Vec<float, 2> by = shift();
    each_index<N>([&](int i) { scores[i] = scores[i] * p.factors.scale_log2 - by[half_of(i)]; });
    uint32_t signs[4] = {~0u, ~0u, ~0u, ~0u};
    each_index<N>([&](int i) { signs[i / 2 % 4] &= __float_as_uint(scores[i]); });
    if (__any_sync(kAllLanes, int(signs[0] & signs[1] & signs[2] & signs[3]) >= 0) && !is_distant) {
      follow(peaks_of(scores) + by);
      each_index<N>([&](int i) { scores[i] -= reference[half_of(i)] - by[half_of(i)]; });
    }
    return decay;
  }
};

template <int N>
FASTOPS_DEVICE void rescale(float (&out)[N], Vec<float, 2> decay) {
  if (!__any_sync(kAllLanes, decay[0] != 1 || decay[1] != 1)) return;
  each_index<N>([&](int i) { out[i] *= decay[half_of(i)]; });
}

}  // namespace fastops::attention
