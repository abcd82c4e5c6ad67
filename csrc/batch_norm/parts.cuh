// The second stage of a sum over each channel: the parts, [parts, Part::kRows, channels], are merged in a fixed order.
//
// threadIdx.x runs across one 32-byte sector of channels, so that few channels still make several blocks, and
// threadIdx.y along the parts. Bound by latency.
#pragma once

#include "common/memory.cuh"
#include "common/reduce.cuh"
#include "common/runtime/launch.cuh"

namespace fastops {

constexpr int kMergeThreads = 1024, kMergeChannels = 8, kPartsInFlight = 4;

inline LaunchShape merge_shape(int64_t parts, int64_t channels) {
  return {.blocks = ceil_div(channels, kMergeChannels),
          .threads = kMergeChannels,
          .thread_rows = next_power_of_two(smaller(ceil_div(parts, kPartsInFlight), kMergeThreads / kMergeChannels)),
          .starts_early = true};
}

// Calls finish(channel, total) in one thread for each channel.
template <typename Part, typename A, typename Finish>
FASTOPS_DEVICE void merge_parts(const A* parts, int64_t count, int64_t channels, Finish&& finish) {
  const int64_t channel = int64_t{blockIdx.x} * kMergeChannels + threadIdx.x;
  ptx::await_previous_kernel();
  Part total{};
  for (int64_t first = threadIdx.y; first < count && channel < channels; first += kPartsInFlight * blockDim.y) {
    Part loaded[kPartsInFlight] = {};
    FASTOPS_UNROLL
    for (int i = 0; i < kPartsInFlight; ++i) {
      const int64_t part = first + i * blockDim.y;
      if (part < count) loaded[i] = Part::at(parts + part * Part::kRows * channels + channel, channels);
    }
    FASTOPS_UNROLL
    for (int i = 0; i < kPartsInFlight; ++i) total += loaded[i];
  }
  total = sum_thread_column<kMergeThreads>(total);
  if (threadIdx.y == 0 && channel < channels) finish(channel, total);
}

}  // namespace fastops
