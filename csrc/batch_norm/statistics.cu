// The mean and the variance of each channel, and their running averages.
//
// Taking the moments is bound by memory: one read.
#include "batch_norm/parts.cuh"
#include "batch_norm/walk.cuh"
#include "common/moments.cuh"

namespace fastops {

template <typename W>
__global__ void __launch_bounds__(kWalkThreads, kResidentBlocks)
    take_moments_kernel(ChannelShape shape, WalkGrid grid, Buffer x, Buffer moments) {
  using A = typename W::A;
  const W walk(shape, grid);
  Moments<A, W::kChannels> total{};
  const auto add = [&](Place place, const typename W::Values& values) {
    if constexpr (W::kPlanar) {
      // About the first value, so that the mean of a constant is exact.
      const A count = place.count,
              mean = values[0] + W::sum_by_channel(values - values[0], place)[0] * fast_reciprocal(count);
      total += Moments<A, 1>{count, {mean}, W::sum_by_channel((values - mean) * (values - mean), place)};
    } else {
      total += values;
    }
  };
  walk.template sweep<From::start>(add, x);
  walk.leave_part(moments, total);
}

template <typename A>
__global__ void __launch_bounds__(kMergeThreads) merge_moments_kernel(StatisticsParams p) {
  using Total = Moments<A, 1>;
  merge_parts<Total>(p.moments.as<A>(), p.parts, p.shape.channels, [&](int64_t channel, const Total& total) {
    const int64_t count = p.shape.per_channel();
    p.mean.as<A>()[channel] = total.mean[0];
    p.variance.as<A>()[channel] = total.squares[0] / larger(count, 1);
    if (p.batches && !p.cumulative && channel == 0) ++*p.batches;
    if (!p.running_mean || count == 0) return;

    const A momentum = p.cumulative ? 1 / A(*p.batches) : A(p.momentum);
    const auto follow = [&](Buffer running, A value) {
      write(running, channel, (1 - momentum) * read<A>(running, channel) + momentum * value);
    };
    follow(p.running_mean, total.mean[0]);
    follow(p.running_variance, total.squares[0] / (count - 1));
  });
}

// In a cumulative average every block reads the count, so none of them may write it.
__global__ void count_batch_kernel(int64_t* batches) { ++*batches; }

int64_t parts_of(const Gpu& gpu, const ChannelShape& shape, DType dtype) { return WalkGrid(gpu, shape, dtype).slices; }

void take_moments(const Gpu& gpu, const ChannelShape& shape, Buffer x, Buffer moments) {
  with_walk<false>(gpu, shape, {}, {x}, [&]<typename W>(W*, const WalkGrid& grid) {
    launch(take_moments_kernel<W>, gpu, grid.launch_shape(), shape, grid, x, moments);
  });
}

void merge_moments(const Gpu& gpu, const StatisticsParams& p) {
  if (p.cumulative) launch(count_batch_kernel, gpu, {.blocks = 1, .threads = 1}, p.batches);
  launch(p.mean.dtype == DType::f64 ? merge_moments_kernel<double> : merge_moments_kernel<float>, gpu,
         merge_shape(p.parts, p.shape.channels), p);
}

}  // namespace fastops
