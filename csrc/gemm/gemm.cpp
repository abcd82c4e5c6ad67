// Carries out a plan.
#include "gemm/kernels.h"

namespace fastops::gemm {
namespace {

int64_t partial_products(const Problem& p, const Plan& plan) {
  const int weights = p.epilogue.fusion == Fusion::gate ? 2 : 1;
  return plan.deferred ? weights * plan.splits * p.matrices() * p.m * p.n : 0;
}

int64_t row_sum_shares(const Problem& p, const Plan& plan) {
  return p.row_sums ? int64_t{plan.splits} * Schedule(p, plan).columns : 0;
}

// Whether every row of every input and output starts on a multiple of 16 bytes.
bool has_aligned_rows(const Epilogue& e) {
  uintptr_t bits = e.stride * size_of(e.dtype);
  for (const void* input : e.inputs) bits |= reinterpret_cast<uintptr_t>(input);
  for (const void* output : e.outputs) bits |= reinterpret_cast<uintptr_t>(output);
  return bits % 16 == 0;
}

void launch_tiles(const Gpu& gpu, const Problem& p, const Plan& plan) {
  const Job job{p, Schedule(p, plan), has_aligned_rows(p.epilogue)};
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

void run(const Gpu& gpu, const Problem& p, const Plan& plan, void* workspace) {
  if (Schedule(p, plan).items() > INT32_MAX) throw std::length_error("fastops: the product has over 2^31 tiles");
  const DType accumulator = accumulator_of(p.dtype);
  const auto workspace_at = [&](int64_t offset) {
    return static_cast<char*>(workspace) + offset * size_of(accumulator);
  };

  Problem first = p;
  if (p.row_sums) first.row_sums = {workspace_at(partial_products(p, plan)), accumulator};
  if (plan.deferred) first.epilogue = {.outputs = {workspace}, .dtype = accumulator, .stride = p.n};
  launch_tiles(gpu, first, plan);

  if (plan.deferred && p.epilogue.fusion == Fusion::gate) {
    Problem up = first;
    up.b = p.b_up;
    up.epilogue.outputs[0] = workspace_at(partial_products(p, plan) / 2);
    launch_tiles(gpu, up, plan);
  }
  if (plan.deferred) launch_finish(gpu, p, workspace, plan.splits);
  if (p.row_sums) launch_row_sum_finish(gpu, first.row_sums, p.row_sums, row_sum_shares(p, plan), p.m);
}

}  // namespace fastops::gemm
