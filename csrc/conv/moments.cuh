// The statistics of a channel, as an epilogue takes them.
#pragma once

#include "common/device.cuh"

namespace fastops::conv {

// Sums of distances from a pivot, which is one of the values. Unlike the sums of x and x^2, they do not cancel under
// a large mean, and still take one pass.
template <typename A>
struct PivotedSums {
  A pivot, sum = 0, squares = 0;

  FASTOPS_DEVICE void add(A value) {
    const A distance = value - pivot;
    sum += distance, squares += distance * distance;
  }

  FASTOPS_DEVICE void write(Buffer moments, int64_t part, int64_t channels, int channel, int count) const {
    A* out = moments.as<A>() + part * 3 * channels + channel;
    const A shift = sum / larger(count, 1), deviations = squares - sum * shift;
    out[0] = count, out[channels] = pivot + shift, out[2 * channels] = deviations < 0 ? 0 : deviations;
  }
};

}  // namespace fastops::conv
