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

void launch_tiles(Gpu gpu, const Problem& p, const Plan& plan) {
  if (plan.multiprocessors) gpu.multiprocessors = plan.multiprocessors;
  const Job job{p, DenseScheduler(p, plan), p.epilogue.has_aligned_rows(), plan.is_independent};
  if (plan.tile == TileName::simt) return launch_simt(gpu, job);
  if (plan.tile == TileName::skinny) return launch_skinny(gpu, job);
  if (p.dtype == DType::f32) return launch_sm80<float>(gpu, job);
  with_half_type(p.dtype, [&]<typename T>(T) {
    switch (plan.tile) {
      case TileName::wide: return launch_sm90<T, TileName::wide>(gpu, job);
      case TileName::ping_pong: return launch_sm90<T, TileName::ping_pong>(gpu, job);
      case TileName::square: return launch_sm90<T, TileName::square>(gpu, job);
      case TileName::medium: return launch_sm90<T, TileName::medium>(gpu, job);
      case TileName::thin: return launch_sm90<T, TileName::thin>(gpu, job);
      default: return launch_sm80<T>(gpu, job);
    }
  });
}

}  // namespace

int64_t workspace_size(const ProblemShape& p, const Plan& plan) {
  return partial_products(p, plan) + partial_row_sums(p, plan) * p.m;
}

void multiply(const Gpu& gpu, const Problem& p, const Plan& plan, void* workspace) {
  Problem first = p;
  if (partial_row_sums(p, plan)) first.row_sums = part_of(workspace, p, partial_products(p, plan));
  if (plan.is_split_k) first.epilogue = {.outputs = {workspace}, .dtype = accumulator_of(p.dtype), .stride = p.n};
  launch_tiles(gpu, first, plan);

  if (plan.is_split_k && p.epilogue.chain.is_gated) {
    Problem up = first;
    up.b = p.b_up;
    up.epilogue.outputs[0] = part_of(workspace, p, partial_products(p, plan) / 2).data;
    launch_tiles(gpu, up, plan);
  }
}

void reduce(const Gpu& gpu, const Problem& p, const Plan& plan, void* workspace) {
  launch_split_k_reduce(gpu, p,
                        {.products = workspace,
                         .row_sums = part_of(workspace, p, partial_products(p, plan)).data,
                         .splits = plan.is_split_k ? plan.splits : 0,
                         .shares = partial_row_sums(p, plan)});
}

}  // namespace fastops::gemm
