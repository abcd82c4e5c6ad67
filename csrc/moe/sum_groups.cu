// The sum of each group's rows, which is the gradient of an expert's bias. A block takes 128 bytes of one group's
// columns, and adds in a fixed order. Bound by memory.
#include "common/index.cuh"
#include "common/memory.cuh"
#include "common/reduce.cuh"
#include "common/runtime/launch.cuh"
#include "moe/moe.h"

namespace fastops::moe {

constexpr int kLanes = 8, kRows = 64, kThreads = kLanes * kRows;

template <typename T>
__global__ void __launch_bounds__(kThreads) sum_groups_kernel(GroupSumParams p, unsigned blocks_per_group) {
  using A = Accumulator<T>;
  constexpr int kSize = kVectorWidth<T>;
  const int group = blockIdx.x / blocks_per_group;
  const int64_t col = (int64_t{blockIdx.x % blocks_per_group} * kLanes + threadIdx.x) * kSize;
  const int count = smaller(p.width - col, kSize);
  ptx::await_previous_kernel();
  const int64_t begin = group > 0 ? p.groups.ends[group - 1] : 0, end = p.groups.ends[group];
  check_index(end, p.groups.rows + int64_t{1}), check_index(begin, end + 1);
  Vec<A, kSize> sum = {};
#pragma unroll 4
  for (int64_t row = begin + threadIdx.y; row < end; row += kRows) {
    const auto values = load<kSize>(p.x.at<T>(p.weights ? p.tokens[row] : row, col), count);
    sum += values * (p.weights ? read<A>(p.weights, p.slots[row]) : A(1));
  }
  sum = sum_thread_column<kThreads>(sum);
  if (threadIdx.y == 0) with_pointer<A>(p.out, [&](auto* out) { store(out + group * p.width + col, sum, count); });
}

void sum_groups(const Gpu& gpu, const GroupSumParams& p) {
  with_float_type(p.dtype, [&]<typename T>(T) {
    const int64_t blocks = ceil_div(p.width, kLanes * kVectorWidth<T>);
    launch(sum_groups_kernel<T>, gpu,
           {.blocks = p.groups.count * blocks, .threads = kLanes, .thread_rows = kRows, .starts_early = true}, p,
           unsigned(blocks));
  });
}

}  // namespace fastops::moe
