// m = beta1 m + (1 - beta1) g;  v = beta2 v + (1 - beta2) g^2
// p -= lr / (1 - beta1^t) * m / (sqrt(v / (1 - beta2^t)) + eps), after the weight decay
//
// A block updates one chunk of one tensor. Step counts, and the decision to skip a step that overflowed, stay on the
// device. Bound by memory: 28 bytes for each float32 parameter.
#include "optim/table.cuh"

namespace fastops {

using AdamTable = Table<kAdamArrays>;

FASTOPS_DEVICE bool is_skipped(const AdamSettings& s) { return s.found_inf && *s.found_inf != 0; }

// A kernel of its own, because every block of the update reads its tensor's count.
__global__ void count_step_kernel(const __grid_constant__ AdamTable table, AdamSettings s) {
  if (!is_skipped(s)) *static_cast<float*>(table.bundles[threadIdx.x].arrays[kStep]) += 1;
}

// 1 - beta^t, without cancelling while beta^t is near 1.
template <typename A>
FASTOPS_DEVICE A bias_correction(double beta, A step) {
  return -expm1(step * log1p(A(beta - 1)));
}

template <typename T>
__global__ void __launch_bounds__(kTableThreads) adam_kernel(const __grid_constant__ AdamTable table, AdamSettings s) {
  using A = Accumulator<T>;
  if (is_skipped(s)) return;
  const Chunk<T, kAdamArrays> chunk(table);
  const bool amsgrad = chunk.bundle->arrays[kMaxSquare];

  const A step = *static_cast<const float*>(chunk.bundle->arrays[kStep]);
  const double lr = s.lr_tensor ? read_scalar(s.lr_tensor) : s.lr;
  const A step_size = A(lr) / bias_correction(s.beta1, step), root_scale = rsqrt(bias_correction(s.beta2, step));
  const A grad_factor = (s.maximize ? -1 : 1) / (s.grad_scale ? A(*s.grad_scale) : 1);
  const A shrink = s.decoupled ? 1 - lr * s.weight_decay : 1, penalty = s.decoupled ? 0 : s.weight_decay;
  const A rate1 = 1 - s.beta1, beta2 = s.beta2, rate2 = 1 - s.beta2, eps = s.eps;

  chunk.each([&](int at) {
    const auto old_p = chunk.load(kParameter, at), old_g = chunk.load(kGradient, at);
    const auto old_m = chunk.load(kMean, at), old_v = chunk.load(kSquare, at);
    const auto p = old_p.unpack();
    auto g = old_g.unpack() * grad_factor;
    if (penalty != 0) g += p * penalty;
    const auto m = old_m.unpack() + (g - old_m.unpack()) * rate1;
    auto v = old_v.unpack() * beta2 + g * g * rate2;
    chunk.store(kMean, at, m);
    chunk.store(kSquare, at, v);
    if (amsgrad) {
      const auto peak = chunk.load(kMaxSquare, at).unpack();
      v = v.from([&](int i) { return v[i] < peak[i] ? peak[i] : v[i]; });
      chunk.store(kMaxSquare, at, v);
    }
    const auto direction = v.from([&](int i) { return m[i] * fast_reciprocal(sqrt(v[i]) * root_scale + eps); });
    chunk.store(kParameter, at, p * shrink - direction * step_size);
  });
}

void adam(const Gpu& gpu, const std::vector<Bundle<kAdamArrays>>& bundles, const AdamSettings& settings) {
  for_each_table(bundles, [&]<typename T>(T, const AdamTable& table) {
    launch(count_step_kernel, gpu, {.blocks = 1, .threads = table.count}, table, settings);
    launch(adam_kernel<T>, gpu, {.blocks = table.chunks(), .threads = kTableThreads}, table, settings);
  });
}

}  // namespace fastops
