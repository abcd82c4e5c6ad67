// The mean and the variance of each channel, and their running averages.
//
// Squares are always taken about a mean, and sets are merged by the formula of Chan, Golub and LeVeque, since
// E[x^2] - mean^2 cancels. Taking the moments is bound by memory: one read.
#include "batch_norm/parts.cuh"
#include "batch_norm/walk.cuh"

namespace fastops {

// Of N channels, over the same positions.
template <typename A, int N>
struct Moments {
  static constexpr int kRows = 3;

  A count;
  Vec<A, N> mean, squares;

  static FASTOPS_DEVICE Moments at(const A* column, int64_t pitch) {
    return {column[0], {column[pitch]}, {column[2 * pitch]}};
  }

  FASTOPS_DEVICE Vec<A, N> row(int index) const {
    return index == 0 ? Vec<A, N>::filled(count) : index == 1 ? mean : squares;
  }

  // Welford's update: the same as below for a set of one, in two thirds of the instructions.
  FASTOPS_DEVICE void operator+=(const Vec<A, N>& values) {
    const Vec<A, N> gap = values - mean;
    mean += gap * fast_reciprocal(++count);
    squares += gap * (values - mean);
  }

  FASTOPS_DEVICE void operator+=(const Moments& other) {
    if (other.count == 0) return;
    const A share = other.count / (count + other.count);
    const Vec<A, N> gap = other.mean - mean;
    mean += gap * share;
    squares += gap * (count * share) * gap + other.squares;
    count += other.count;
  }
};

template <typename W>
__global__ void __launch_bounds__(kWalkThreads, kResidentBlocks)
    take_moments_kernel(ChannelShape shape, WalkGrid grid, Buffer x, Buffer moments) {
  using A = typename W::A;
  const W walk(shape, grid);
  Moments<A, W::kChannels> total{};
  const auto add = [&](Place place, const typename W::Values& values) {
    if constexpr (W::kPlanar) {
      const A count = place.count, mean = values.sum() / count;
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
  with_walk(gpu, shape, {}, {x}, [&]<typename W>(W*, const WalkGrid& grid) {
    launch(take_moments_kernel<W>, gpu, grid.launch_shape(), shape, grid, x, moments);
  });
}

void merge_moments(const Gpu& gpu, const StatisticsParams& p) {
  if (p.cumulative) launch(count_batch_kernel, gpu, {.blocks = 1, .threads = 1}, p.batches);
  launch(p.mean.dtype == DType::f64 ? merge_moments_kernel<double> : merge_moments_kernel<float>, gpu,
         merge_shape(p.parts, p.shape.channels), p);
}

}  // namespace fastops
