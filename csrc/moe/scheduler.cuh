// Which tile of a grouped product is next. It walks the schedule's entries as DenseScheduler walks a matrix's rows of
// tiles, or by depth its matrices.
#pragma once

#include "common/memory.cuh"
#include "gemm/scheduler.h"
#include "moe/kernels.h"

namespace fastops::moe {

// By rows there is one matrix, so `matrix` carries the end of the tile's rows to the epilogue instead.
struct GroupedWork : gemm::Work {
  Span span;
};

template <Grouping kGrouping>
class GroupedScheduler : public gemm::DenseScheduler {
 public:
  static constexpr bool kByRows = kGrouping == Grouping::rows;

  GroupedScheduler(const GroupedProblem& grouped, const gemm::Plan& plan, const Span* schedule)
      : DenseScheduler(with_every_entry(grouped), plan),
        schedule_(schedule),
        depth_(depth_of(plan.tile, grouped.p.dtype)),
        bias_bytes_(grouped.bias_stride * size_of(grouped.p.epilogue.bias.dtype)) {}

  // For whole warps. The shuffles tell the compiler that their lanes agree.
  FASTOPS_DEVICE GroupedWork work(uint32_t item, int rank = 0) const {
    GroupedWork work{DenseScheduler::work(item, rank)};
    const Span span = load_whole(schedule_ + (kByRows ? work.m / kTileRows : work.matrix));
    const auto agreed = [](int value) { return __shfl_sync(kAllLanes, value, 0); };
    work.span = {agreed(span.group), agreed(span.begin), agreed(span.end), Span::Pair(agreed(span.pair))};
    if constexpr (kByRows) {
      work.m = work.span.begin, work.matrix = work.span.end, work.batch[0] = 0, work.batch[1] = work.span.group;
    } else {
      // An empty group gets a stage of zeros.
      work.matrix = work.span.group, work.k_begin = 0;
      work.k_end = larger(ceil_div(unsigned(work.span.end - work.span.begin), depth_), 1u);
    }
    return work;
  }

  // Every other wave runs backwards. By depth the longest groups come first, so that evens out the blocks' shares.
  template <typename Visit>
  FASTOPS_DEVICE void each_work(Visit&& visit) const {
    const int shift = cluster - 1;
    const uint32_t wave = gridDim.x >> shift;
    uint32_t to_next = 2 * (wave - (blockIdx.x >> shift)) - 1;
    for (uint32_t item = blockIdx.x >> shift; item < count_; item += to_next, to_next = 2 * wave - to_next) {
      const GroupedWork next = work(item, blockIdx.x & shift);
      if (next.span.pair != Span::unused) visit(next);
    }
  }

  FASTOPS_DEVICE gemm::Bias bias_of(const gemm::Problem& p, const gemm::Work& work) const {
    if constexpr (!kByRows) return {};
    const gemm::Bias& bias = p.epilogue.bias;
    const auto of_group = [&](const void* first) {
      return static_cast<const char*>(first) + work.batch[1] * bias_bytes_;
    };
    return {of_group(bias.values), bias.up_values ? of_group(bias.up_values) : nullptr, bias.dtype};
  }

 private:
  static gemm::Problem with_every_entry(const GroupedProblem& grouped) {
    gemm::Problem p = grouped.p;
    if (kByRows) p.m = schedule_size(kGrouping, grouped.groups) * kTileRows;
    return p;
  }

  const Span* schedule_;
  uint32_t count_ = items(), depth_;
  int64_t bias_bytes_;  // 0 if there is no bias
};

template <Grouping kGrouping>
using GroupedJob = gemm::JobWith<GroupedScheduler<kGrouping>>;

template <Grouping kGrouping>
GroupedJob<kGrouping> job_of(const GroupedTask& task) {
  return {task.grouped.p, {task.grouped, task.plan, task.schedule}, true};
}

// The job as a dense mainloop must see it. By depth, k is that of one group.
template <typename T>
FASTOPS_DEVICE GroupedJob<Grouping::depth> job_of_group(GroupedJob<Grouping::depth> job, const Span& span) {
  gemm::Problem& p = job.p;
  p.k = span.end - span.begin, p.row_sums = {};
  p.b.data = static_cast<const T*>(p.b.data) + span.begin * p.b.k_stride;
  return job;
}

template <typename T>
FASTOPS_DEVICE const GroupedJob<Grouping::rows>& job_of_group(const GroupedJob<Grouping::rows>& job, const Span&) {
  return job;
}

// Row r of the groups is this row of A.
FASTOPS_DEVICE int source_row(const int* tokens, int row) { return tokens ? tokens[row] : row; }

}  // namespace fastops::moe
