// y[i] = x[i] / (1 - p) if draw(i) >= p * 2^16, and otherwise 0. The gradient is the same map, so no mask is stored.
//
// draw(i) is the (i mod 8)-th 16 bits of philox(seed, i / 8). At 32 bits a draw, Philox would be slower than memory.
// A thread takes two 16-byte vectors. Bound by memory: one read and one write.
#include "dropout/dropout.h"

#include <cmath>

#include "common/map.cuh"
#include "common/philox.cuh"

namespace fastops {

constexpr int kThreads = 256, kVectorsPerThread = 2, kDrawsPerCounter = 8;

template <typename A>
struct Factors {
  const int64_t* seed;
  uint32_t threshold;
  A scale;

  explicit Factors(Mask mask)
      : seed(mask.seed),
        threshold(std::floor(mask.probability * 65536 + 0.5)),
        scale(mask.probability < 1 ? 1 / (1 - mask.probability) : 0) {}

  // For the N elements from `first`, which is a multiple of N.
  template <int N>
  FASTOPS_DEVICE Vec<A, N> at(uint64_t key, uint64_t first) const {
    Vec<uint32_t, 4> words = philox(key, first / kDrawsPerCounter);
    if (N < 8 && first & 4) words[0] = words[2], words[1] = words[3];
    if (N < 4 && first & 2) words[0] = words[1];
    return Vec<A, N>::from([&](int i) { return (words[i / 2] >> i % 2 * 16 & 0xffff) >= threshold ? scale : 0; });
  }
};

// Without x, writes the factors themselves.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    dropout_kernel(Factors<Accumulator<T>> factors, T* y, const T* x, int64_t count) {
  constexpr int kWidth = kVectorWidth<T>;
  const auto first_of = [](int v) {
    return ((int64_t{blockIdx.x} * kVectorsPerThread + v) * kThreads + threadIdx.x) * kWidth;
  };
  const auto count_of = [&](int v) { return int(larger(smaller(count - first_of(v), kWidth), 0)); };
  const uint64_t key = *factors.seed;
  Packed<T, kWidth> loaded[kVectorsPerThread];
  FASTOPS_UNROLL
  for (int v = 0; v < kVectorsPerThread; ++v) loaded[v] = load_packed<kWidth>(x + first_of(v), x ? count_of(v) : 0);
  FASTOPS_UNROLL
  for (int v = 0; v < kVectorsPerThread; ++v) {
    const auto drawn = factors.template at<kWidth>(key, first_of(v));
    store(y + first_of(v), is_half<T> || x ? loaded[v].unpack() * drawn : drawn, count_of(v));
  }
}

void drop_elements(const Gpu& gpu, Mask mask, Buffer y, Buffer x, int64_t count) {
  with_float_type(y.dtype, [&]<typename T>(T) {
    launch(dropout_kernel<T>, gpu,
           {.blocks = ceil_div(count, kThreads * kVectorsPerThread * kVectorWidth<T>), .threads = kThreads},
           Factors<Accumulator<T>>(mask), y.as<T>(), x.as<const T>(), count);
  });
}

struct Scale {
  template <typename A>
  FASTOPS_DEVICE A operator()(A x, A factor) const {
    return x * factor;
  }
};

void drop_groups(const Gpu& gpu, Mask mask, const Shape& shape, const Strided& y, const Strided& x,
                 const Strided& factors, int64_t count) {
  drop_elements(gpu, mask, factors.buffer, {}, count);
  with_float_type(y.buffer.dtype, [&]<typename T>(T) {
    launch_map<MapTypes<T, T, Accumulator<T>>>(gpu, shape, Scale{}, y, x, factors);
  });
}

}  // namespace fastops
