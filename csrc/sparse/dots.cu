// out[entry] = left[entry's row] . right[entry's column], which is the gradient of the values.
//
// A group of lanes takes four entries, so the work is even whatever the rows' lengths. Neighbouring entries share a row
// of `left`, which L1 keeps. Bound by memory: one row of `right` for each entry.
#include "common/reduce.cuh"
#include "common/runtime/launch.cuh"
#include "sparse/access.cuh"

namespace fastops::sparse {

constexpr int kThreads = 256, kEntriesPerGroup = 4;

template <typename T, bool kAligned>
__global__ void __launch_bounds__(kThreads, 2) dots_kernel(DotParams p) {
  constexpr int kWidth = kVectorWidth<T>;
  using A = Accumulator<T>;
  const int64_t first = (int64_t{blockIdx.x} * blockDim.y + threadIdx.y) * kEntriesPerGroup;
  int rows[kEntriesPerGroup], cols[kEntriesPerGroup];
  FASTOPS_UNROLL
  for (int i = 0; i < kEntriesPerGroup; ++i) {
    // Groups past the end repeat the last entry, since every lane must join the shuffles.
    const Entry entry = p.list[smaller(first + i, p.entries - 1)];
    rows[i] = entry.row, cols[i] = entry.col;
  }
  A dots[kEntriesPerGroup] = {};
#pragma unroll 1
  for (int64_t col = threadIdx.x * kWidth; col < p.width; col += blockDim.x * kWidth) {
    const int count = smaller(p.width - col, kWidth);
    Packed<T, kWidth> left[kEntriesPerGroup], right[kEntriesPerGroup];
    FASTOPS_UNROLL
    for (int i = 0; i < kEntriesPerGroup; ++i) {
      left[i] = load_vector<kAligned>(p.left.as<T>() + rows[i] * p.width + col, count);
      right[i] = load_vector<kAligned>(p.right.as<T>() + cols[i] * p.width + col, count);
    }
    FASTOPS_UNROLL
    for (int i = 0; i < kEntriesPerGroup; ++i) dots[i] += (left[i].unpack() * right[i].unpack()).sum();
  }
  FASTOPS_UNROLL
  for (int i = 0; i < kEntriesPerGroup; ++i) {
    const A dot = reduce_lanes<Sum>(dots[i], blockDim.x);
    if (threadIdx.x == 0 && first + i < p.entries) p.out.as<T>()[first + i] = narrow<T>(dot);
  }
}

void dots_at_entries(const Gpu& gpu, const DotParams& p) {
  with_float_type(p.out.dtype, [&]<typename T>(T) {
    const int lanes = next_power_of_two(smaller(ceil_div(p.width, kVectorWidth<T>), kWarpSize)),
              groups = kThreads / lanes;
    const bool is_aligned = has_aligned_rows(p.left, p.width) && has_aligned_rows(p.right, p.width);
    launch(is_aligned ? dots_kernel<T, true> : dots_kernel<T, false>, gpu,
           {.blocks = ceil_div(p.entries, groups * kEntriesPerGroup), .threads = lanes, .thread_rows = groups}, p);
  });
}

}  // namespace fastops::sparse
