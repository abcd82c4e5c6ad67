// out[outer, slice, col] = sum over the slice's rows of in[outer, row, col]
//
// threadIdx.x runs along the columns and threadIdx.y down the rows. The order of additions is fixed, so this also
// serves as the second stage of every deterministic parameter gradient. Bound by memory: one read.
#pragma once

#include "common/memory.cuh"
#include "common/reduce.cuh"
#include "common/runtime/launch.cuh"

namespace fastops {

struct ColumnSum {
  Buffer in, out;
  int64_t outer = 1, rows, cols;
  int64_t slices = 1;
  Buffer second_out;  // Optional: takes the second of two outers.
};

constexpr int kColumnSumThreads = 256;

template <typename T>
__global__ void __launch_bounds__(kColumnSumThreads) column_sum_kernel(ColumnSum p) {
  constexpr int kWidth = kVectorWidth<T>, kLoadsInFlight = 4;
  using A = Accumulator<T>;
  // Floats are added as doubles, so that a sum which cancels is still right to its last place.
  using Total = Vec<std::conditional_t<is_half<T>, float, double>, kWidth>;
  const uint32_t tiles = ceil_div(p.cols, blockDim.x * kWidth);
  const int64_t col = (int64_t{blockIdx.x % tiles} * blockDim.x + threadIdx.x) * kWidth;
  const int64_t outer_and_slice = blockIdx.x / tiles, slice = outer_and_slice % p.slices;
  const int count = smaller(p.cols - col, kWidth);
  const T* in = p.in.as<T>() + outer_and_slice / p.slices * p.rows * p.cols + col;

  ptx::await_previous_kernel();
  Total total = {};
  const int64_t step = p.slices * blockDim.y;
  for (int64_t row = slice * blockDim.y + threadIdx.y; row < p.rows; row += kLoadsInFlight * step) {
    Packed<T, kWidth> loaded[kLoadsInFlight];
    FASTOPS_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) {
      loaded[i] = load_packed<kWidth>(in + (row + i * step) * p.cols, row + i * step < p.rows ? count : 0);
    }
    FASTOPS_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) total += Total::from([&](int j) { return loaded[i].unpack()[j]; });
  }
  total = sum_thread_column<kColumnSumThreads>(total);
  if (threadIdx.y > 0) return;
  const auto rounded = Vec<A, kWidth>::from([&](int j) { return A(total[j]); });
  const bool is_second = p.second_out && outer_and_slice == 1;
  with_pointer<A>(is_second ? p.second_out : p.out,
                  [&](auto* out) { store(out + (is_second ? 0 : outer_and_slice * p.cols) + col, rounded, count); });
}

template <typename T>
void launch_column_sum(const Gpu& gpu, const ColumnSum& p) {
  // Tall inputs get tiles of only 64 bytes, to spread few columns over many blocks.
  const int64_t vectors = ceil_div(p.cols, kVectorWidth<T>);
  const int rows_wanted = next_power_of_two(smaller(ceil_div(p.rows, 4 * p.slices), kColumnSumThreads / 4));
  const int threads = next_power_of_two(smaller(vectors, kColumnSumThreads / rows_wanted));
  launch(column_sum_kernel<T>, gpu,
         {.blocks = p.outer * p.slices * ceil_div(vectors, threads),
          .threads = threads,
          .thread_rows = kColumnSumThreads / threads,
          .starts_early = true},
         p);
}

}  // namespace fastops
