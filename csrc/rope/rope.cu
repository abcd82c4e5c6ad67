// (a, b) -> (a cos - b sin, b cos + a sin), for pairs of columns that are half the rotated width apart, or adjacent.
// The gradient is the inverse rotation.
//
// A thread takes two 16-byte vectors of one head. Bound by memory: the tables stay in cache.
#include "rope/rope.h"

#include "common/memory.cuh"
#include "common/runtime/launch.cuh"

namespace fastops {

constexpr int kThreads = 256;

// A head's threads: first those that rotate, then those that copy the remaining columns.
template <int kWidth>
constexpr int threads_per_head(const RopeParams& p) {
  return ceil_div(p.pairs, kWidth) + ceil_div(p.head_size - 2 * p.pairs, 2 * kWidth);
}

template <typename T>
__global__ void __launch_bounds__(kThreads) rope_kernel(RopeParams p) {
  constexpr int kWidth = kVectorWidth<T>;
  using A = Accumulator<T>;
  using Values = Vec<A, kWidth>;

  const unsigned per_head = threads_per_head<kWidth>(p), per_token = per_head * p.heads;
  const uint64_t thread = uint64_t{blockIdx.x} * kThreads + threadIdx.x, token = thread / per_token;
  ptx::await_previous_kernel();
  if (token >= p.batch * p.length) return;
  const unsigned in_token = thread - token * per_token;
  const int head = in_token / per_head, pair = in_token % per_head * kWidth;
  const int64_t sample = token / p.length, position = token - sample * p.length;

  const bool in_table = pair < p.pairs, halves = in_table && !p.interleaved;
  const int first = in_table ? (halves ? pair : 2 * pair) : 2 * (p.pairs + pair - round_up(p.pairs, kWidth));
  const int second = first + (halves ? p.pairs : kWidth);
  const int end = in_table ? 2 * p.pairs : p.head_size;
  const int first_count = (halves ? p.pairs : end) - first, second_count = end - second;

  const T* x = p.x.as<T>() + sample * p.x_strides[0] + position * p.x_strides[1] + head * p.x_strides[2];
  const auto low = load_packed<kWidth>(x + first * p.x_strides[3], first_count, p.x_strides[3]);
  const auto high = load_packed<kWidth>(x + second * p.x_strides[3], second_count, p.x_strides[3]);
  T* y = p.y.as<T>() + (token * p.heads + head) * p.head_size;
  if (!in_table || head >= p.rotated_heads) {
    store_packed(y + first, low, first_count);
    store_packed(y + second, high, second_count);
    return;
  }

  const auto from_table = [&](Buffer table) {
    const int64_t offset = sample * p.table_strides[0] + position * p.table_strides[1] + pair;
    return with_pointer<A>(table, [&](const auto* data) { return load<kWidth>(data + offset, p.pairs - pair); });
  };
  const Values cos = from_table(p.cos), sin = from_table(p.sin) * (p.inverse ? -1 : 1);
  Values u = low.unpack(), v = high.unpack();
  if (halves) {
    const Values a = u, b = v;
    u = a * cos - b * sin;
    v = b * cos + a * sin;
  } else {
    FASTOPS_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      A* both = 2 * i < kWidth ? &u[2 * i] : &v[2 * i - kWidth];
      const A a = both[0], b = both[1];
      both[0] = a * cos[i] - b * sin[i];
      both[1] = b * cos[i] + a * sin[i];
    }
  }
  store(y + first, u, first_count);
  store(y + second, v, second_count);
}

void rope(const Gpu& gpu, const RopeParams& p) {
  with_float_type(p.x.dtype, [&]<typename T>(T) {
    const int64_t threads = p.batch * p.length * p.heads * threads_per_head<kVectorWidth<T>>(p);
    launch(rope_kernel<T>, gpu, {.blocks = ceil_div(threads, kThreads), .threads = kThreads, .starts_early = true}, p);
  });
}

}  // namespace fastops
