// Turns the groups' ends into a schedule, and clears the rows that are in no group. Both are bound by latency.
#include "common/index.cuh"
#include "common/memory.cuh"
#include "common/reduce.cuh"
#include "common/runtime/launch.cuh"
#include "moe/moe.h"

namespace fastops::moe {

constexpr int kThreads = 256, kWarps = kThreads / kWarpSize;

FASTOPS_DEVICE Span span_of(const Groups& groups, int group) {
  const int begin = group > 0 ? groups.ends[group - 1] : 0, end = groups.ends[group];
  check_index(end, groups.rows + int64_t{1}), check_index(begin, end + int64_t{1});
  return {group, begin, end, Span::together};
}

// The sum of term(span) over the first `count` groups, for a whole warp.
template <typename Term>
FASTOPS_DEVICE int sum_over(const Groups& groups, int count, Term&& term) {
  int sum = 0;
  for (int group = threadIdx.x; group < count; group += kWarpSize) sum += term(span_of(groups, group));
  return reduce_lanes<Sum>(sum);
}

FASTOPS_DEVICE int tiles_in(const Span& span) { return ceil_div(unsigned(span.end - span.begin), kTileRows); }

// A warp lists the tiles of one group. One more warp fills the rest.
__global__ void __launch_bounds__(kThreads) schedule_rows_kernel(Groups groups, Span* schedule, int size) {
  const int group = blockIdx.x * kWarps + threadIdx.y;
  ptx::await_previous_kernel();
  if (group > groups.count) return;
  const int first = sum_over(groups, group, tiles_in);
  if (group == groups.count) {
    // Beside the last tile, a block of its cluster runs one that has no rows.
    for (int at = first + threadIdx.x; at < size; at += kWarpSize)
      schedule[at] = {0, 0, 0, (at ^ 1) < first ? Span::apart : Span::unused};
    return;
  }
  const Span whole = span_of(groups, group);
  const int tiles = tiles_in(whole);
  for (int tile = threadIdx.x; tile < tiles; tile += kWarpSize) {
    const int begin = whole.begin + tile * kTileRows, other = ((first + tile) ^ 1) - first;
    schedule[first + tile] = {group, begin, begin + smaller(whole.end - begin, kTileRows),
                              other >= 0 && other < tiles ? Span::together : Span::apart};
  }
}

// A warp finds one group's place among them all, the longest first.
__global__ void __launch_bounds__(kThreads) schedule_depth_kernel(Groups groups, Span* schedule) {
  const int group = blockIdx.x * kWarps + threadIdx.y;
  ptx::await_previous_kernel();
  if (group >= groups.count) return;
  const Span mine = span_of(groups, group);
  const int place = sum_over(groups, groups.count, [&](const Span& other) {
    const int excess = (other.end - other.begin) - (mine.end - mine.begin);
    return excess > 0 || (excess == 0 && other.group < group);
  });
  if (threadIdx.x == 0) schedule[place] = mine;
}

void make_schedule(const Gpu& gpu, Grouping grouping, const Groups& groups, Span* schedule) {
  const LaunchShape shape{
      .blocks = groups.count / kWarps + 1, .threads = kWarpSize, .thread_rows = kWarps, .starts_early = true};
  if (grouping == Grouping::depth) return launch(schedule_depth_kernel, gpu, shape, groups, schedule);
  launch(schedule_rows_kernel, gpu, shape, groups, schedule, int(schedule_size(grouping, groups)));
}

__global__ void __launch_bounds__(kThreads) clear_ungrouped_rows_kernel(Groups groups, float* matrix, int64_t stride) {
  ptx::await_previous_kernel();
  const int first = groups.count > 0 ? span_of(groups, groups.count - 1).end : 0;
  const int64_t step = 4 * int64_t{gridDim.x} * kThreads;
  for (int64_t at = first * stride + 4 * thread_in_grid(); at < groups.rows * stride; at += step)
    store_aligned(matrix + at, Packed<float, 4>{});
}

void clear_ungrouped_rows(const Gpu& gpu, const Groups& groups, const Rows& matrix, DType dtype) {
  const int64_t stride = matrix.stride * size_of(dtype) / sizeof(float);
  const int64_t blocks = smaller(ceil_div(groups.rows * stride, 4 * kThreads), 2 * gpu.multiprocessors);
  launch(clear_ungrouped_rows_kernel, gpu, {.blocks = blocks, .threads = kThreads, .starts_early = true}, groups,
         matrix.at<float>(0), stride);
}

}  // namespace fastops::moe
