// out[outer, inner] = the sum or the maximum of in[outer, :, inner], in a fixed order.
//
// A thread folds 16-byte vectors, which lie along the length if inner is 1, and otherwise across it. The threads that
// share a result then combine theirs. Bound by memory: one read.
#include "reduce/reduce.h"

#include "common/map.cuh"
#include "common/reduce.cuh"

namespace fastops {

constexpr int kThreads = 256, kLoadsInFlight = 4;

// A vector whose += is Op.
template <typename Op, typename A, int N>
struct Folded {
  Vec<A, N> values;

  FASTOPS_DEVICE void operator+=(const Folded& other) {
    values = Vec<A, N>::from([&](int i) { return Op{}(values[i], other.values[i]); });
  }
};

// Folds the vectors at in + i * stride, for i = first, first + step, ... below `end`. count_at(i) of their elements
// exist.
template <typename Op, typename T, typename CountAt>
FASTOPS_DEVICE auto fold(const T* in, int64_t stride, int64_t first, int64_t step, int64_t end, CountAt&& count_at) {
  using A = Accumulator<T>;
  constexpr int kWidth = kVectorWidth<T>;
  constexpr A kIdentity = Op::template identity<A>;
  Folded<Op, A, kWidth> total{Vec<A, kWidth>::filled(kIdentity)};
  for (int64_t at = first; at < end; at += kLoadsInFlight * step) {
    int counts[kLoadsInFlight];
    Packed<T, kWidth> loaded[kLoadsInFlight];
    FASTOPS_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) {
      counts[i] = at + i * step < end ? count_at(at + i * step) : 0;
      loaded[i] = load_packed<kWidth>(in + (at + i * step) * stride, counts[i]);
    }
    // Missing elements load as zeros, which a sum need not mask. Adding by batches slows the growth of its error.
    const auto unpacked = [&](int i) {
      return Folded<Op, A, kWidth>{kIdentity == 0 ? loaded[i].unpack()
                                                  : loaded[i].unpack().first(counts[i], kIdentity)};
    };
    auto batch = unpacked(0);
    FASTOPS_UNROLL
    for (int i = 1; i < kLoadsInFlight; ++i) batch += unpacked(i);
    total += batch;
  }
  return total;
}

// threadIdx.x runs along the length, and threadIdx.y over the results.
template <typename T, typename Op>
__global__ void __launch_bounds__(kThreads) reduce_along_kernel(ReduceParams p) {
  using A = Accumulator<T>;
  constexpr int kWidth = kVectorWidth<T>;
  const int64_t result = int64_t{blockIdx.x} * blockDim.y + threadIdx.y, outer = result / p.slices;
  const int64_t first = (result - outer * p.slices) * blockDim.x + threadIdx.x;
  ptx::await_previous_kernel();
  const auto folded =
      fold<Op>(p.in.as<T>() + outer * p.length, 1, first * kWidth, p.slices * blockDim.x * kWidth,
               outer < p.outer ? p.length : 0, [&](int64_t at) { return smaller(p.length - at, kWidth); });
  A total = folded.values[0];
  FASTOPS_UNROLL
  for (int i = 1; i < kWidth; ++i) total = Op{}(total, folded.values[i]);
  total = reduce_thread_row<Op>(total);
  if (threadIdx.x == 0 && outer < p.outer) write<A>(p.out, result, total / A(p.divisor));
}

// threadIdx.x runs across the results, and threadIdx.y along the length.
template <typename T, typename Op>
__global__ void __launch_bounds__(kThreads) reduce_across_kernel(ReduceParams p) {
  using A = Accumulator<T>;
  constexpr int kWidth = kVectorWidth<T>;
  const int64_t vectors = ceil_div(p.inner, kWidth), vector = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int64_t line = vector / vectors, col = (vector - line * vectors) * kWidth, outer = line / p.slices;
  const int count = outer < p.outer ? smaller(p.inner - col, kWidth) : 0;
  ptx::await_previous_kernel();
  const auto folded = fold<Op>(p.in.as<T>() + outer * p.length * p.inner + col, p.inner,
                               (line - outer * p.slices) * blockDim.y + threadIdx.y, p.slices * blockDim.y, p.length,
                               [&](int64_t) { return count; });
  auto total = sum_thread_column<kThreads>(folded).values;
  if (threadIdx.y > 0) return;
  if (p.divisor != 1) total = total.map([&](A v) { return v / A(p.divisor); });
  with_pointer<A>(p.out, [&](auto* out) { store(out + line * p.inner + col, total, count); });
}

// Gives each thread a few batches of loads where the length allows, and a run of at least 128 bytes to each warp.
static LaunchShape shape_for(const ReduceParams& p) {
  const int width = 16 / size_of(p.in.dtype);
  const auto sharing = [&](int64_t vectors, int most) {
    return next_power_of_two(smaller(ceil_div(vectors, 2 * kLoadsInFlight * p.slices), most));
  };
  if (p.inner == 1) {
    const int64_t vectors = ceil_div(p.length, width);
    const int threads = larger(sharing(vectors, kThreads), next_power_of_two(smaller(vectors, 8)));
    return {ceil_div(p.outer * p.slices, kThreads / threads), threads, kThreads / threads};
  }
  const int64_t vectors = ceil_div(p.inner, width);
  const int thread_rows = sharing(p.length, kThreads / next_power_of_two(smaller(vectors, 8)));
  return {ceil_div(p.outer * p.slices * vectors, kThreads / thread_rows), kThreads / thread_rows, thread_rows};
}

int64_t slices_for(const Gpu& gpu, const ReduceParams& p) {
  const LaunchShape shape = shape_for(p);
  const int64_t per_load = p.inner == 1 ? shape.threads * (16 / size_of(p.in.dtype)) : shape.thread_rows;
  return larger(smaller(16 * gpu.multiprocessors / shape.blocks, p.length / (2 * kLoadsInFlight * per_load)), 1);
}

void reduce(const Gpu& gpu, const ReduceParams& p) {
  LaunchShape shape = shape_for(p);
  shape.starts_early = true;
  with_float_type(p.in.dtype, [&]<typename T>(T) {
    const auto run = [&]<typename Op>(Op) {
      launch(p.inner == 1 ? reduce_along_kernel<T, Op> : reduce_across_kernel<T, Op>, gpu, shape, p);
    };
    p.reduction == Reduction::sum ? run(Sum{}) : run(MaxOrNan{});
  });
}

struct Mark {
  template <typename A>
  FASTOPS_DEVICE A operator()(A x, A maximum) const {
    return x == maximum;
  }
};

struct Share {
  template <typename A>
  FASTOPS_DEVICE A operator()(A mark, A grad, A ties) const {
    return mark * (ties == 1 ? grad : grad / ties);
  }
};

void mark_maxima(const Gpu& gpu, const Shape& shape, const Strided& marks, const Strided& x, const Strided& maximum) {
  with_float_type(x.buffer.dtype,
                  [&]<typename T>(T) { launch_map<MapTypes<T>>(gpu, shape, Mark{}, marks, x, maximum); });
}

void share_among_marks(const Gpu& gpu, const Shape& shape, const Strided& marks, const Strided& grad,
                       const Strided& ties) {
  with_float_type(marks.buffer.dtype, [&]<typename T>(T) {
    launch_map<MapTypes<T, T, Accumulator<T>>>(gpu, shape, Share{}, marks, marks, grad, ties);
  });
}

}  // namespace fastops
