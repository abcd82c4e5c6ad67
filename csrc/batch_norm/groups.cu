// Group norm's second stages. A block merges the parts of one group of one sample, in a fixed order, and gives the
// result to each of its channels. Bound by latency.
#include "batch_norm/batch_norm.h"
#include "common/memory.cuh"
#include "common/moments.cuh"
#include "common/reduce.cuh"
#include "common/runtime/launch.cuh"

namespace fastops {

constexpr int kGroupThreads = 256;

class Group {
 public:
  FASTOPS_DEVICE Group(const ChannelShape& shape, int64_t groups)
      : channels_(shape.channels),
        size_(shape.channels / groups),
        sample_(blockIdx.x / groups),
        first_((blockIdx.x - sample_ * groups) * size_) {
    ptx::await_previous_kernel();
  }

  // The sum of term(column, channel) over its channels in each part, which has kRows rows. Every thread gets it.
  template <int kRows, typename A, typename Term>
  FASTOPS_DEVICE auto sum(A* all_parts, int64_t parts, Term&& term) const {
    using Total = decltype(term(all_parts, first_));
    __shared__ Total result;
    Total total{};
    for (int64_t i = threadIdx.y; i < parts * size_; i += blockDim.y) {
      const int64_t part = i / size_, channel = first_ + i - part * size_;
      total += term(all_parts + (sample_ * parts + part) * kRows * channels_ + channel, channel);
    }
    total = sum_thread_column<kGroupThreads>(total);
    if (threadIdx.y == 0) result = total;
    __syncthreads();
    return result;
  }

  // In a table of [samples, channels].
  FASTOPS_DEVICE int64_t place() const { return sample_ * channels_ + first_; }
  FASTOPS_DEVICE int64_t size() const { return size_; }

  template <typename A>
  FASTOPS_DEVICE void fill(A* table, A value) const {
    for (int64_t i = threadIdx.y; i < size_; i += blockDim.y) table[place() + i] = value;
  }

 private:
  int64_t channels_, size_, sample_, first_;
};

template <typename A>
__global__ void __launch_bounds__(kGroupThreads) merge_group_moments_kernel(StatisticsParams p, int64_t groups) {
  using Total = Moments<A, 1>;
  const Group group(p.shape, groups);
  const Total total = group.sum<Total::kRows>(p.moments.as<A>(), p.parts,
                                              [&](A* column, int64_t) { return Total::at(column, p.shape.channels); });
  group.fill(p.mean.as<A>(), total.mean[0]);
  group.fill(p.variance.as<A>(), total.squares[0] / larger(group.size() * p.shape.per_channel(), 1));
}

template <typename A>
__global__ void __launch_bounds__(kGroupThreads)
    merge_group_gradients_kernel(Normalization norm, ChannelGradients p, int64_t parts) {
  const Group group(norm.shape, norm.groups);
  const int64_t channels = norm.shape.channels;
  const A rstd = rsqrt(read<A>(norm.variance, group.place()) + A(norm.eps));
  const auto total = group.sum<2>(p.partial_sums.as<A>(), parts, [&](A* column, int64_t channel) {
    return Vec<A, 2>{column[0], column[channels] *= rstd} * (norm.weight ? read<A>(norm.weight, channel) : 1);
  });
  if (!p.through_statistics) return;
  const A share = rstd / (group.size() * norm.shape.per_channel());
  group.fill(p.through_statistics.as<A>(), total[0] * share);
  group.fill(p.through_statistics.as<A>() + norm.shape.samples * channels, total[1] * rstd * share);
}

static LaunchShape group_shape(const ChannelShape& shape, int64_t groups, int64_t parts) {
  return {.blocks = shape.samples * groups,
          .threads = 1,
          .thread_rows = next_power_of_two(smaller(larger(parts, 1) * shape.channels / groups, kGroupThreads)),
          .starts_early = true};
}

void merge_group_moments(const Gpu& gpu, const StatisticsParams& p, int64_t groups) {
  launch(p.mean.dtype == DType::f64 ? merge_group_moments_kernel<double> : merge_group_moments_kernel<float>, gpu,
         group_shape(p.shape, groups, p.parts), p, groups);
}

void merge_group_gradients(const Gpu& gpu, const Normalization& norm, const ChannelGradients& p, int64_t parts) {
  launch(norm.x.dtype == DType::f64 ? merge_group_gradients_kernel<double> : merge_group_gradients_kernel<float>, gpu,
         group_shape(norm.shape, norm.groups, parts), norm, p, parts);
}

}  // namespace fastops
