// Carries out a plan.
#include "gemm/kernels.h"

namespace fastops::gemm {
namespace {

int64_t partial_products(const ProblemShape& p, const Plan& plan) {
  const int weights = p.chain.is_gated ? 2 : 1;
  return plan.is_split_k ? weights * plan.splits * p.matrices * p.m * p.n : 0;
}

// A single share is the result, and goes straight to its place.
int64_t partial_row_sums(const ProblemShape& p, const Plan& plan) {
  const int64_t shares = p.has_row_sums ? Tiling(p, plan).row_sum_shares() : 0;
  return shares > 1 ? shares : 0;
}

Buffer part_of(void* workspace, const Problem& p, int64_t offset) {
  const DType accumulator = accumulator_of(p.dtype);
  return {static_cast<char*>(workspace) + offset * size_of(accumulator), accumulator};
}

// What the tiles compute: under split-K, raw accumulators in the workspace.
Job job_of(const Task& task) {
  const auto& [whole, plan, workspace] = task;
  Problem p = whole;
  if (partial_row_sums(whole, plan)) p.row_sums = part_of(workspace, p, partial_products(whole, plan));
  if (plan.is_split_k) p.epilogue = {.outputs = {workspace}, .dtype = accumulator_of(p.dtype), .stride = p.n};
  return {p, DenseScheduler(p, plan), p.epilogue.has_aligned_rows()};
}

void launch_tiles(Gpu gpu, const Job& job, const Plan& plan) {
  const Problem& p = job.p;
  if (plan.multiprocessors) gpu.multiprocessors = plan.multiprocessors;
  if (plan.tile == TileName::simt) return launch_simt(gpu, job);
  if (plan.tile == TileName::skinny) return launch_skinny(gpu, job);
  with_tensor_core_type(p.dtype, [&]<typename T>(T) {
    switch (plan.tile) {
      case TileName::sm80: return launch_sm80<T>(gpu, job);
      case TileName::wide: return launch_sm90<T, TileName::wide>(gpu, job);
      case TileName::medium: return launch_sm90<T, TileName::medium>(gpu, job);
      case TileName::thin: return launch_sm90<T, TileName::thin>(gpu, job);
      default: break;
    }
    if constexpr (is_half<T>) {
      if (plan.tile == TileName::square) return launch_sm90<T, TileName::square>(gpu, job);
      launch_sm90<T, TileName::ping_pong>(gpu, job);
    } else {
      launch_sm90<T, TileName::tf32_ping_pong>(gpu, job);
    }
  });
}

void multiply(const Gpu& gpu, const Task& task, bool is_independent = false) {
  const auto& [p, plan, workspace] = task;
  Job job = job_of(task);
  job.is_independent = is_independent;
  launch_tiles(gpu, job, plan);
  if (!plan.is_split_k || !p.epilogue.chain.is_gated) return;

  job.p.b = p.b_up;
  Extension of_up = p.extension ? *p.extension : Extension{};
  of_up.b = of_up.b_up;
  if (p.extension) job.p.extension = &of_up;
  job.p.epilogue.outputs[0] = part_of(workspace, p, partial_products(p, plan) / 2).data;
  job.has_aligned_rows = job.p.epilogue.has_aligned_rows();
  launch_tiles(gpu, job, plan);
}

void reduce(const Gpu& gpu, const Task& task) {
  const auto& [p, plan, workspace] = task;
  launch_split_k_reduce(gpu, p,
                        {.products = workspace,
                         .row_sums = part_of(workspace, p, partial_products(p, plan)).data,
                         .splits = plan.is_split_k ? plan.splits : 0,
                         .shares = partial_row_sums(p, plan)});
}

bool fit_one_wave(const Gpu& gpu, const Task& first, const Task& second) {
  const auto can_pair = [](const Task& task) {
    return task.plan.tile == kPairedTile && task.plan.cluster == 1 && !task.p.epilogue.chain.is_gated &&
           size_of(task.p.dtype) == 2;
  };
  return can_pair(first) && can_pair(second) && first.p.dtype == second.p.dtype &&
         Tiling(first.p, first.plan).items() + Tiling(second.p, second.plan).items() <= gpu.multiprocessors;
}

// Another product beside it would gain nothing, and its stores would slow these reads.
bool saturates_memory(const Gpu& gpu, const Task& task) {
  return task.plan.tile == TileName::thin && Tiling(task.p, task.plan).items() > gpu.multiprocessors;
}

}  // namespace

int64_t workspace_size(const ProblemShape& p, const Plan& plan) {
  return partial_products(p, plan) + partial_row_sums(p, plan) * p.m;
}

void run(const Gpu& gpu, const Task& task) {
  multiply(gpu, task);
  reduce(gpu, task);
}

void run_both(const Gpu& gpu, const Task& first, const Task& second) {
  if (fit_one_wave(gpu, first, second)) {
    with_half_type(first.p.dtype, [&]<typename T>(T) { launch_sm90_pair<T>(gpu, job_of(first), job_of(second)); });
  } else {
    multiply(gpu, first), multiply(gpu, second, !saturates_memory(gpu, first));
  }
  reduce(gpu, first), reduce(gpu, second);
}

}  // namespace fastops::gemm
