// From per-row losses to one number, and from unscaled gradients to final ones. The count of valid labels stays on the
// device throughout.
#include "common/index.cuh"
#include "common/map.cuh"
#include "common/total.cuh"
#include "loss/loss.h"

namespace fastops {

template <typename A>
__global__ void __launch_bounds__(kTotalThreads) sum_losses_kernel(Labels labels, const A* losses, LossSums* of_block) {
  LossSums sums{};
  const int64_t step = int64_t{gridDim.x} * kTotalThreads;
  for (int64_t row = int64_t{blockIdx.x} * kTotalThreads + threadIdx.x; row < labels.rows; row += step) {
    sums.losses += losses[row];
    const int64_t target = read_index(labels.target, row);
    if (target == labels.ignore_index) continue;
    if (labels.class_weight) check_index(target, labels.classes);
    sums.weights += labels.class_weight ? read<A>(labels.class_weight, target) : 1;
  }
  leave_block_sums(of_block, sums);
}

void reduce_losses(const Gpu& gpu, const Labels& labels, Buffer losses, const Total& total) {
  const int blocks = smaller(ceil_div(labels.rows, kTotalThreads), max_total_blocks(gpu));
  const auto run = [&]<typename A>(A) {
    launch(sum_losses_kernel<A>, gpu, {.blocks = blocks, .threads = kTotalThreads}, labels, losses.as<const A>(),
           total.of_block);
  };
  losses.dtype == DType::f64 ? run(double{}) : run(float{});
  finish_total(gpu, total, blocks);
}

struct Rescale {
  Buffer first, second;
  double constant;

  template <typename A>
  FASTOPS_DEVICE A operator()(A x) const {
    return x * (read<A>(first, 0) * read<A>(second, 0) * A(constant));
  }
};

void rescale(const Gpu& gpu, const Shape& shape, const Strided& out, const Strided& x, Buffer first, Buffer second,
             double constant) {
  with_float_type(out.buffer.dtype, [&]<typename T>(T) {
    launch_map<MapTypes<T, Accumulator<T>>>(gpu, shape, Rescale{first, second, constant}, out, x);
  });
}

}  // namespace fastops
