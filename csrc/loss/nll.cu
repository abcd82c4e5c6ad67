// loss[n, d] = -w[t] * x[n, t, d], with t = target[n, d]. The gradient is -w[t] at that one place, and zero elsewhere.
//
// A thread takes one label. Forward reads only the chosen entries; backward is bound by the zeros that it writes.
#include "common/index.cuh"
#include "common/runtime/launch.cuh"
#include "common/upstream.cuh"
#include "loss/loss.h"

namespace fastops {

constexpr int kThreads = 256;

template <typename A>
__global__ void __launch_bounds__(kThreads) nll_kernel(NllParams p) {
  const Labels& labels = p.labels;
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= labels.rows) return;
  const int64_t target = read_index(labels.target, index);
  if (target == labels.ignore_index) {
    if (p.losses) p.losses.as<A>()[index] = 0;
    return;
  }
  check_index(target, labels.classes);

  const int64_t sample = index / p.inner, place = index - sample * p.inner;
  const int64_t offset = sample * p.strides[0] + target * p.strides[1] + place * p.strides[2];
  const A derivative = labels.class_weight ? -read<A>(labels.class_weight, target) : -1;
  if (p.losses) {
    p.losses.as<A>()[index] = derivative * read<A>(p.x, offset);
  } else {
    write<A>(p.x, offset, derivative * upstream_at<A>(p.scale, index));
  }
}

void nll(const Gpu& gpu, const NllParams& p) {
  if (!p.losses) fill_zero(gpu, p.x.data, p.labels.rows * p.labels.classes * size_of(p.x.dtype));
  launch(p.x.dtype == DType::f64 ? nll_kernel<double> : nll_kernel<float>, gpu,
         {.blocks = ceil_div(p.labels.rows, kThreads), .threads = kThreads}, p);
}

}  // namespace fastops
