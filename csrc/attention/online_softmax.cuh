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
  // float16 weights are kept 2^7 too large, or those of many faint keys would be subnormal.
  static constexpr int kLift = std::is_same_v<T, f16> ? 7 : 0;
  // A multiply-add subtracts a rounded reference from an exact product. Beyond this exponent the difference would show.
  static constexpr float kDistant = 1024;

  // `near` is the exponent that the multiply-add subtracts. If kChecksSigns, the reference lies `reference` beyond it,
  // which is zero unless it is unset or distant. Otherwise `reference` is a score, and in those cases `near` is -inf.
  Vec<float, 2> near = Vec<float, 2>::filled(kChecksSigns ? 0 : -kInfinity<float>);
  Vec<float, 2> reference = Vec<float, 2>::filled(-kInfinity<float>);
  Vec<float, 2> total = {};  // this thread's share: lanes are added up only at the end

  // Turns scores into weights. Returns the factors that bring earlier sums to the new reference.
  template <int N>
  FASTOPS_DEVICE Vec<float, 2> step(float (&scores)[N], const Params& p) {
    const Vec<float, 2> decay = kChecksSigns ? to_exponents_by_signs(scores, p) : to_exponents_by_peaks(scores, p);
    // A block is summed on its own: one by one, faint weights would vanish beside a strong one.
    Vec<float, 2> block = {-0.f, -0.f};
    each_index<N>([&](int i) { block[half_of(i)] += scores[i] = ptx::exp2_approx(scores[i]); });
    total = total * decay + block;
    return decay;
  }

  FASTOPS_DEVICE RowSum<float> row_sum(const Params& p, int half) const {
    const float peak =
        kChecksSigns ? (near[half] + reference[half]) * kLn2 : reference[half] * (kLogits ? 1 : p.factors.scale);
    return {peak, reduce_lanes<Sum>(total[half], 4) * (1.f / (1 << kLift))};
  }

  // What normalises a row of the output.
  static FASTOPS_DEVICE float factor_for(const Params& p, RowSum<float> sum) {
    return sum.total == 0 ? 0 : fast_reciprocal(sum.total * (1 << kLift)) * (kLogits ? p.factors.keep : 1);
  }

  // Saves the lse of a tile's strip from query `first` on, and returns the factors that normalise the output.
  FASTOPS_DEVICE Vec<float, 2> finish(const Params& p, const Tile& tile, int first) const {
    float* lse = static_cast<float*>(p.lse) + p.lse_offset(tile, tile.head) + first;
    const int rows = tile.mask.queries - first;
    return Vec<float, 2>::from([&](int half) {
      RowSum<float> sum = row_sum(p, half);
      const float decay = p.sinks ? sum.add_sink(sink_of<float>(p, tile.head)) : 1;
      if (const int row = accumulator_row(2 * half); threadIdx.x % 4 == 0 && row < rows) lse[row] = lse_of(sum);
      return decay * factor_for(p, sum);
    });
  }

 private:
  // Its error scales a whole row of every gradient, which float32 shows. There it is rounded only once.
  static FASTOPS_DEVICE float lse_of(RowSum<float> sum) {
    if constexpr (std::is_same_v<T, float>) return sum.peak + log(double{sum.total});
    return sum.peak + __log2f(sum.total) * kLn2;
  }

  template <int N>
  static FASTOPS_DEVICE Vec<float, 2> peaks_in_lane(const float (&scores)[N]) {
    float peaks[4] = {scores[0], scores[1], scores[2], scores[3]};
    each_index<N - 4>([&](int i) { peaks[i % 4] = fmaxf(peaks[i % 4], scores[i + 4]); });
    return {fmaxf(peaks[0], peaks[1]), fmaxf(peaks[2], peaks[3])};
  }

  template <int N>
  static FASTOPS_DEVICE Vec<float, 2> peaks_of(const float (&scores)[N]) {
    return peaks_in_lane(scores).map([](float peak) { return reduce_lanes<Max>(peak, 4); });
  }

  template <int N>
  FASTOPS_DEVICE Vec<float, 2> to_exponents_by_peaks(float (&scores)[N], const Params& p) {
    const float to_log2 = kLogits ? float(kLog2e) : p.factors.scale_log2;
    const Vec<float, 2> peaks = peaks_in_lane(scores);
    const auto holds = [&](int half) { return fmaf(peaks[half], to_log2, -near[half]) <= kLift + kSlack; };
    Vec<float, 2> decay = {1, 1}, subtrahend = near;
    if (kLogits || __any_sync(kAllLanes, !(holds(0) & holds(1)))) {
      each_index<2>([&](int half) {
        const float peak = reduce_lanes<Max>(peaks[half], 4), lead = (peak - reference[half]) * to_log2;
        reference[half] = lead > kSlack ? peak : reference[half];
        decay[half] = lead > kSlack ? ptx::exp2_approx(-lead) : 1;
      });
      // A bias may be as low as the lowest float, so logits are always shifted before they are scaled.
      if (kLogits || __any_sync(kAllLanes, fmaxf(fabsf(reference[0]), fabsf(reference[1])) * to_log2 > kDistant)) {
        each_index<N>([&](int i) { scores[i] -= finite_or_zero(reference[half_of(i)]); });
        near = near.filled(-kInfinity<float>), subtrahend = near.filled(-kLift);
      } else {
        near = subtrahend = reference * to_log2 - kLift;
      }
    }
    each_index<N>([&](int i) { scores[i] = fmaf(scores[i], to_log2, -subtrahend[half_of(i)]); });
    return decay;
  }

  template <int N>
  FASTOPS_DEVICE Vec<float, 2> to_exponents_by_signs(float (&scores)[N], const Params& p) {
    Vec<float, 2> decay = {1, 1};
    const auto to_exponent = [&](float score, int half) { return fmaf(score, p.factors.scale_log2, -near[half]); };
    // Returns how far the reference now lies from the former `near`.
    const auto follow = [&](float peak, int half) {
      if (peak > reference[half]) {
        decay[half] *= ptx::exp2_approx(reference[half] - (peak + kSlack));
        reference[half] = peak + kSlack;
      }
      const float distance = finite_or_zero(reference[half]);
      if (fabsf(near[half] + reference[half]) < kDistant) near[half] += reference[half], reference[half] = 0;
      return distance;
    };
    // An unset reference moves first, which spares a tile's first block the second pass.
    if (__any_sync(kAllLanes, fminf(reference[0], reference[1]) == -kInfinity<float>)) {
      const Vec<float, 2> peaks = peaks_of(scores);
      each_index<2>([&](int half) { follow(to_exponent(peaks[half], half), half); });
    }
    each_index<N>([&](int i) { scores[i] = to_exponent(scores[i], half_of(i)); });
    uint32_t signs[4] = {~0u, ~0u, ~0u, ~0u};
    each_index<N>([&](int i) { signs[i / 2 % 4] &= __float_as_uint(scores[i]); });
    const bool is_overtaken = int(signs[0] & signs[1] & signs[2] & signs[3]) >= 0;
    if (__any_sync(kAllLanes, is_overtaken | (reference[0] != 0) | (reference[1] != 0))) {
      const Vec<float, 2> peaks = peaks_of(scores);
      const auto by = Vec<float, 2>::from([&](int half) { return follow(peaks[half], half); });
      each_index<N>([&](int i) { scores[i] -= by[half_of(i)]; });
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
