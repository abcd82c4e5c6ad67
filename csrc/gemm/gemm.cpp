// Carries out a plan.
#include "gemm/kernels.h"

namespace fastops::gemm {
namespace {

int64_t partial_products(const Problem& p, const Plan& plan) {
  const int weights = p.epilogue.fusion == Fusion::gate ? 2 : 1;
  return plan.deferred ? weights * plan.splits * p.matrices() * p.m * p.n : 0;
}

int64_t row_sum_shares(const Problem& p, const Plan& plan) {
  return p.row_sums ? int64_t{plan.splits} * Tiling(p, plan).columns : 0;
}

Buffer part_of(void* workspace, const Problem& p, int64_t offset) {
  const DType accumulator = accumulator_of(p.dtype);
  return {static_cast<char*>(workspace) + offset * size_of(accumulator), accumulator};
}

void launch_tiles(Gpu gpu, const Problem& p, const Plan& plan) {
  if (plan.multiprocessors) gpu.multiprocessors = plan.multiprocessors;
  const Job job{p, Schedule(p, plan), p.epilogue.has_aligned_rows(), plan.is_independent};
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

int64_t workspace_size(const Problem& p, const Plan& plan) {
  return partial_products(p, plan) + row_sum_shares(p, plan) * p.m;
}

void multiply(const Gpu& gpu, const Problem& p, const Plan& plan, void* workspace) {
  Problem first = p;
  if (p.row_sums) first.row_sums = part_of(workspace, p, partial_products(p, plan));
  if (plan.deferred) first.epilogue = {.outputs = {workspace}, .dtype = accumulator_of(p.dtype), .stride = p.n};
  launch_tiles(gpu, first, plan);

  if (plan.deferred && p.epilogue.fusion == Fusion::gate) {
    Problem up = first;
    up.b = p.b_up;
    up.epilogue.outputs[0] = part_of(workspace, p, partial_products(p, plan) / 2).data;
    launch_tiles(gpu, up, plan);
  }
}

void finish(const Gpu& gpu, const Problem& p, const Plan& plan, void* workspace) {
  launch_finish(gpu, p,
                {.products = workspace,
                 .row_sums = part_of(workspace, p, partial_products(p, plan)).data,
                 .splits = plan.deferred ? plan.splits : 0,
                 .shares = row_sum_shares(p, plan)});
}

}  // namespace fastops::gemm
