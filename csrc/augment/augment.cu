// batch_images[b] = (shifted(flipped(images[indices[b]])) / 255 - mean) / deviation, where what shifts in is black
//
// A thread makes one pixel. A sample's shift and flip are philox(seed, its index), so one seed serves a whole epoch,
// and the draws do not depend on the batch size. Bound by latency at the usual batch sizes.
#include "augment/augment.h"

#include "common/index.cuh"
#include "common/memory.cuh"
#include "common/philox.cuh"
#include "common/runtime/launch.cuh"

namespace fastops {

constexpr int kThreads = 256;

template <typename A>
__global__ void __launch_bounds__(kThreads) augment_kernel(AugmentParams p) {
  const int64_t pixel = int64_t{blockIdx.x} * kThreads + threadIdx.x, slot = pixel / (p.height * p.width);
  if (slot >= p.batch) return;
  const int place = pixel - slot * p.height * p.width;
  const int64_t sample = read_index(p.indices, slot);
  check_index(sample, p.samples);
  if (place == 0) p.batch_labels[slot] = read_index(p.labels, sample);

  const Vec<uint32_t, 4> draws = philox(*p.seed, sample);
  const auto shift_by = [&](uint32_t draw) { return int(uint64_t{draw} * (2 * p.shift + 1) >> 32) - p.shift; };
  const int row = place / p.width + shift_by(draws[0]), shifted_col = place % p.width + shift_by(draws[1]);
  const int col = p.flips && draws[2] & 1 ? p.width - 1 - shifted_col : shifted_col;
  const bool is_inside = row >= 0 && row < p.height && col >= 0 && col < p.width;
  const int64_t source = sample * p.strides[0] + row * p.strides[2] + col * p.strides[3];
  for (int channel = 0; channel < p.channels; ++channel) {
    const A value = is_inside ? p.images[source + channel * p.strides[1]] : 0;
    write(p.batch_images, pixel * p.channels + channel,
          (value / 255 - p.mean.as<A>()[channel]) / p.deviation.as<A>()[channel]);
  }
}

void augment(const Gpu& gpu, const AugmentParams& p) {
  launch(p.mean.dtype == DType::f64 ? augment_kernel<double> : augment_kernel<float>, gpu,
         {.blocks = ceil_div(p.batch * p.height * p.width, kThreads), .threads = kThreads}, p);
}

}  // namespace fastops
