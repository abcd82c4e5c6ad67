// forward:  out = x + sin(frequency * x)^2 / frequency
// backward: out = grad * (1 + sin(2 * frequency * x))
//
// A thread owns one 16-byte vector. Bound by memory in float32; in the half types the sine may be the limit.
#include "snake.h"

#include "common/memory.cuh"
#include "common/runtime/launch.cuh"

using namespace fastops;

constexpr int kThreads = 256;

template <typename T>
__global__ void __launch_bounds__(kThreads) snake_kernel(SnakeParams p) {
  using A = Accumulator<T>;
  constexpr int kWidth = kVectorWidth<T>;
  const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kWidth;
  if (first >= p.count) return;
  const int count = smaller(p.count - first, kWidth);
  const A frequency = p.frequency;

  const auto x = load<kWidth>(p.x.as<T>() + first, count);
  if (p.grad) {
    const auto grad = load<kWidth>(p.grad.as<T>() + first, count);
    store(p.out.as<T>() + first, grad * x.map([&](A v) { return 1 + sin(2 * frequency * v); }), count);
  } else {
    const auto sine = x.map([&](A v) { return sin(frequency * v); });
    store(p.out.as<T>() + first, x + sine * sine * (1 / frequency), count);
  }
}

void launch_snake(const Gpu& gpu, const SnakeParams& p) {
  with_float_type(p.x.dtype, [&]<typename T>(T) {
    launch(snake_kernel<T>, gpu, {.blocks = ceil_div(p.count, kThreads * kVectorWidth<T>), .threads = kThreads}, p);
  });
}
