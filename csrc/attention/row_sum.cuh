// The sums along a row of scores: the softmax's denominator, and backward's delta.
#pragma once

#include "attention/attention.h"
#include "common/memory.cuh"

namespace fastops::attention {

// total * exp(peak). The two stay apart until the end, since a large peak would round log(total) away.
template <typename A>
struct alignas(2 * sizeof(A)) RowSum {
  A peak, total;

  // The total, had it been taken from another peak, which is finite.
  FASTOPS_DEVICE A total_from(A other) const { return total * fast_exp(peak - other); }

  FASTOPS_DEVICE A lse() const { return peak + log(total); }

  // Adds a logit that has no value. Returns the factor that brings the row's weights to the new peak.
  FASTOPS_DEVICE A add_sink(A sink) {
    const A joined = fmax(peak, sink), decay = fast_exp(peak - finite_or_zero(joined));
    *this = {joined, total * decay + fast_exp(sink - finite_or_zero(joined))};
    return decay;
  }
};

template <typename A>
FASTOPS_DEVICE A sink_of(const Params& p, int head) {
  return p.sinks ? read<A>(p.sinks, head) : -kInfinity<A>;
}

// Backward rebuilds probabilities as exp(logit - lse). Beyond this size, the rounding of lse would show in them, so the
// row's peak is sought again, and they are exp(logit - peak - rest).
template <typename T>
constexpr float kDistantLse = is_half<T> ? 1024 : 128;

template <typename T, typename A>
FASTOPS_DEVICE bool is_distant(A lse) {
  return fabs(lse) > kDistantLse<T> && lse != -kInfinity<A>;
}

template <typename A>
struct alignas(2 * sizeof(A)) SplitLse {
  A peak, rest;

  // No probability exceeds 1, however its score was rounded this time.
  FASTOPS_DEVICE A subtracted_from(A logit) const {
    const A exponent = logit - peak - rest;
    return exponent > 0 ? 0 : exponent;
  }
};

// Stands in p.row_lse for all of a block of kQueryPadding queries whose values are in p.split_lse: a negative zero.
constexpr uint32_t kLseIsSplit = 0x80000000;

// A head's pairs, or null if they are not in use where p.row_lse holds `lse`.
FASTOPS_DEVICE const SplitLse<float>* split_lse_if(float lse, const BackwardParams& p, const Sequence& s, int head) {
  if (__float_as_uint(lse) != kLseIsSplit) return nullptr;
  return static_cast<const SplitLse<float>*>(p.split_lse) + p.padded_offset(s, head);
}

// `sum` is that of the gradients of the keys' logits, as `delta` gave them. With the right delta, they and the sink's
// add up to the gradient of lse.
template <typename A>
FASTOPS_DEVICE A corrected_delta(const BackwardParams& p, const Tile& tile, int query, A delta, A sum) {
  const int64_t place = p.lse_offset(tile, tile.head) + query;
  const A lse = static_cast<const A*>(p.lse)[place];
  if (lse == -kInfinity<A>) return delta;
  sum -= fast_exp(sink_of<A>(p, tile.head) - lse) * delta;
  return delta + (sum - (p.grad_lse ? static_cast<const A*>(p.grad_lse)[place] : 0));
}

}  // namespace fastops::attention
