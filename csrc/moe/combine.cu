// From the experts' rows back to the tokens. Each token gathers its own, in a fixed order, so there are no atomics.
// Bound by memory: every row is read once.
#include "common/divider.h"
#include "common/index.cuh"
#include "common/memory.cuh"
#include "common/reduce.cuh"
#include "common/runtime/launch.cuh"
#include "moe/moe.h"

namespace fastops::moe {

constexpr int kThreads = 256;

// A thread makes 16 bytes of the result.
template <typename T>
__global__ void __launch_bounds__(kThreads) combine_kernel(CombineParams p, Divider by_vectors) {
  using A = Accumulator<T>;
  constexpr int kSize = kVectorWidth<T>, kInFlight = 4;
  int64_t token = thread_in_grid();
  const int64_t col = int64_t{by_vectors.split(token)} * kSize;
  ptx::await_previous_kernel();
  if (token >= p.tokens) return;
  const int count = smaller(p.width - col, kSize);
  Vec<A, kSize> sum = {};
  for (int64_t first = token * p.k, end = first + p.k; first < end; first += kInFlight) {
    const auto rows = Vec<int, kInFlight>::from([&](int i) { return first + i < end ? p.row_of_slot[first + i] : -1; });
    Packed<T, kSize> loaded[kInFlight];
    const auto load_each = [&](auto load) FASTOPS_INLINE {
      each_index<kInFlight>(
          [&](int i) { loaded[i] = rows[i] < 0 ? Packed<T, kSize>{} : load(p.rows.at<T>(rows[i], col)); });
    };
    count == kSize ? load_each([](const T* place) { return load_aligned<kSize>(place); })
                   : load_each([&](const T* place) { return load_packed<kSize>(place, count); });
    const auto weights = Vec<A, kInFlight>::from(
        [&](int i) { return p.weights && rows[i] >= 0 ? read<A>(p.weights, first + i) : A(1); });
    each_index<kInFlight>([&](int i) { sum += loaded[i].unpack() * weights[i]; });
  }
  store(p.out.as<T>() + token * p.width + col, sum, count);
}

void combine(const Gpu& gpu, const CombineParams& p) {
  with_float_type(p.out.dtype, [&]<typename T>(T) {
    const int64_t vectors = ceil_div(p.width, kVectorWidth<T>);
    launch(combine_kernel<T>, gpu,
           {.blocks = ceil_div(p.tokens * vectors, kThreads), .threads = kThreads, .starts_early = true}, p,
           Divider(vectors));
  });
}

// A row of threads takes a slot.
template <typename T>
__global__ void __launch_bounds__(kThreads) weight_gradient_kernel(WeightGradientParams p) {
  using A = Accumulator<T>;
  constexpr int kSize = kVectorWidth<T>;
  const int64_t slot = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  ptx::await_previous_kernel();
  const int row = slot < p.slots ? p.row_of_slot[slot] : -1;
  A sum = 0;
  if (row >= 0) {
    for (int64_t i = threadIdx.x; i < p.dots_per_row; i += blockDim.x) sum += *p.dots.at<A>(row, i);
  }
  if (row >= 0 && p.bias) {
    const T* grad = p.grad.at<T>(slot / p.k);
    const int64_t start = read_index(p.ids, slot) * p.width;
    for (int64_t col = threadIdx.x * kSize; col < p.width; col += blockDim.x * kSize) {
      const int count = smaller(p.width - col, kSize);
      const auto bias = with_pointer<A>(p.bias, [&](const auto* all) { return load<kSize>(all + start + col, count); });
      sum += (load<kSize>(grad + col, count) * bias).sum();
    }
  }
  sum = reduce_lanes<Sum>(sum, blockDim.x);
  if (slot < p.slots && threadIdx.x == 0) write<A>(p.out, slot, sum);
}

void weight_gradient(const Gpu& gpu, const WeightGradientParams& p) {
  const int lanes = p.bias ? kWarpSize : 4, rows = kThreads / lanes;
  const LaunchShape shape{
      .blocks = ceil_div(p.slots, rows), .threads = lanes, .thread_rows = rows, .starts_early = true};
  with_float_type(p.dtype, [&]<typename T>(T) { launch(weight_gradient_kernel<T>, gpu, shape, p); });
}

}  // namespace fastops::moe
