// The second stages: merging the moments of patches, and adding up the splits of a gradient. Both keep a fixed order.
#include "common/column_sum.cuh"
#include "common/moments.cuh"
#include "conv/conv.h"

namespace fastops::conv {

constexpr int kMostMergeRows = 16, kMergeThreads = kMostMergeRows * kWarpSize, kLoadsInFlight = 8;

// merged[i] = the union of the parts that a block takes in turn with the others
//
// A lane owns a channel, and threadIdx.y runs down the parts. Bound by the latency of L2.
template <typename A>
__global__ void __launch_bounds__(kMergeThreads)
    merge_moments_kernel(const A* parts, int64_t count, int64_t channels, A* merged) {
  const int part = blockIdx.x % kMomentParts, channel = blockIdx.x / kMomentParts * kWarpSize + threadIdx.x;
  ptx::await_previous_kernel();
  using Part = Moments<A, 1>;
  const int step = kMomentParts * blockDim.y;
  const A* column = parts + smaller(channel, channels - 1);
  Part total{};
  for (int64_t first = part * blockDim.y + threadIdx.y; first < count; first += kLoadsInFlight * step) {
    Part loaded[kLoadsInFlight] = {};
    each_index<kLoadsInFlight>([&](int i) {
      if (first + i * step < count)
        loaded[i] = Part::at(column + (first + i * step) * Part::kRows * channels, channels);
    });
    each_index<kLoadsInFlight>([&](int i) { total += loaded[i]; });
  }
  total = sum_thread_column<kMergeThreads>(total);
  if (threadIdx.y > 0 || channel >= channels) return;
  each_index<Part::kRows>(
      [&](int row) { merged[(part * Part::kRows + row) * channels + channel] = total.row(row)[0]; });
}

void merge_moments(const Gpu& gpu, Buffer parts, int64_t count, int channels, Buffer merged) {
  const LaunchShape shape{
      .blocks = kMomentParts * ceil_div(channels, kWarpSize),
      .threads = kWarpSize,
      .thread_rows = next_power_of_two(smaller(ceil_div(count, kMomentParts * kLoadsInFlight), kMostMergeRows)),
      .starts_early = true};
  const auto run = [&]<typename A>(A) {
    launch(merge_moments_kernel<A>, gpu, shape, parts.as<A>(), count, channels, merged.as<A>());
  };
  merged.dtype == DType::f64 ? run(double{}) : run(float{});
}

void sum_rows(const Gpu& gpu, Buffer in, int64_t rows, int64_t cols, int64_t slices, Buffer out) {
  with_float_type(in.dtype, [&]<typename T>(T) { launch_column_sum<T>(gpu, {in, out, 1, rows, cols, slices}); });
}

void fill_with_zeros(const Gpu& gpu, Buffer buffer, int64_t count) {
  fill_zero(gpu, buffer.data, count * size_of(buffer.dtype));
}

}  // namespace fastops::conv
