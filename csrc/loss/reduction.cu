// From per-row losses to one number, and from unscaled gradients to final ones. The count of valid labels stays on the
// device throughout.
#include "common/index.cuh"
#include "common/map.cuh"
#include "common/reduce.cuh"
#include "loss/loss.h"

namespace fastops {

constexpr int kThreads = 1024;

// One block, and sums in double, so that the result depends neither on scheduling nor on the row count.
template <typename A>
__global__ void __launch_bounds__(kThreads) reduce_losses_kernel(ReduceLossesParams p) {
  const Labels& labels = p.labels;
  double total = 0, weight = 0;
  for (int64_t row = threadIdx.x; row < labels.rows; row += blockDim.x) {
    total += p.losses.as<A>()[row];
    const int64_t target = read_index(labels.target, row);
    if (target == labels.ignore_index) continue;
    if (labels.class_weight) check_index(target, labels.classes);
    weight += labels.class_weight ? read<A>(labels.class_weight, target) : 1;
  }
  total = reduce_thread_row<Sum>(total);
  weight = p.mean ? reduce_thread_row<Sum>(weight) : 1;
  if (threadIdx.x > 0) return;
  write<A>(p.loss, 0, total / weight);
  write<A>(p.factor, 0, weight == 0 ? 0 : 1 / weight);
}

void reduce_losses(const Gpu& gpu, const ReduceLossesParams& p) {
  const int threads = smaller(round_up(p.labels.rows + 1, kWarpSize), kThreads);
  launch(p.losses.dtype == DType::f64 ? reduce_losses_kernel<double> : reduce_losses_kernel<float>, gpu,
         {.blocks = 1, .threads = threads}, p);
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
