// Chooses among the three kernels, and carries out that plan.
#include "float8/product.h"

#include <cstdio>
#include <string_view>

#include "float8/quantize.h"
#include "gemm/kernels.h"
#include "gemm/planning.h"

namespace fastops::float8 {
namespace {

using gemm::Plan;
using gemm::TileName;

// A stage takes as long as one of the 16-bit GEMM, whose clocks these are.
struct TileCost {
  double per_stage, epilogue;
};
constexpr TileCost kWide{1024, 2800}, kPingPong{785, 4000}, kSm80{875, 4000};
constexpr double kReduceBytesPerClock = 2000;
constexpr int kFewestStagesPerSplit = 4;

Plan candidate(const gemm::ProblemShape& p, TileName tile, int splits, int cluster) {
  const bool has_usual_rows = p.output_dtype == p.dtype && p.has_dense_aligned_rows;
  return {tile, splits, cluster, splits > 1 || !p.chain.runs_on(tile) || !(p.chain.is_basic || has_usual_rows)};
}

int64_t partial_products(const gemm::ProblemShape& p, const Plan& plan) {
  return plan.is_split_k ? (p.chain.is_gated ? 2 : 1) * plan.splits * p.m * p.n : 0;
}

int64_t items_in_wave(const Gpu& gpu, const Plan& plan) { return gpu.multiprocessors / plan.cluster; }

double estimate(const Gpu& gpu, const gemm::ProblemShape& p, const Plan& plan) {
  const gemm::Tiling tiling(p, plan);
  const bool hides_epilogue = plan.tile == TileName::ping_pong;
  const TileCost cost = hides_epilogue ? kPingPong : plan.tile == TileName::wide ? kWide : kSm80;
  const double waves = ceil_div(tiling.items(), items_in_wave(gpu, plan));
  const double mainloop = ceil_div(tiling.k_stages, plan.splits) * cost.per_stage;
  const double epilogue = cost.epilogue * (plan.is_split_k || p.output_dtype != p.dtype || !p.is_plain ? 2 : 1);
  const double clocks = hides_epilogue ? mainloop + (waves - 1) * larger(mainloop, 0.75 * epilogue) + epilogue
                                       : waves * (mainloop + epilogue);
  if (!plan.is_split_k) return clocks;
  const double bytes = 4.0 * (partial_products(p, plan) + p.m * p.n);
  return clocks * (p.chain.is_gated ? 2 : 1) + gemm::kLaunchClocks + bytes / kReduceBytesPerClock;
}

void launch_tiles(const Gpu& gpu, const gemm::Problem& p, const Plan& plan, const Scaling& scaling) {
  if (p.k == 0) return clear(gpu, static_cast<float*>(p.epilogue.outputs[0]), p.m * p.n);
  const gemm::Job job{p, {p, plan}, p.epilogue.has_aligned_rows()};
  with_half_type(p.dtype, [&]<typename T>(T) {
    if (plan.tile == TileName::sm80) return launch_sm80<T>(gpu, job, scaling);
    (plan.tile == TileName::wide ? launch_sm90<T, TileName::wide> : launch_sm90<T, TileName::ping_pong>)(gpu, job,
                                                                                                         scaling);
  });
}

}  // namespace

Plan make_plan(const Gpu& gpu, const gemm::Problem& problem, const Scaling& scaling) {
  const gemm::ProblemShape p(problem);
  if (p.k == 0) return {.is_split_k = true};  // The epilogue alone, on zeros.
  const bool is_hopper = gemm::path_for(gpu, problem, false) == Path::sm90;
  const int64_t stages = ceil_div(p.k, gemm::depth_of(TileName::wide, p.dtype));
  const int most_splits = p.is_extended ? 1 : smaller(stages, INT32_MAX);
  // Ping-pong has no registers for promotion.
  const bool may_ping_pong = is_hopper && (scaling.promotion_stages == 0 || stages <= scaling.promotion_stages);
  const TileName usual = is_hopper ? TileName::wide : TileName::sm80;

  char label[16];
  if (int splits, cluster; std::sscanf(gemm::plan_setting(), "%15[^,],%d,%d", label, &splits, &cluster) == 3) {
    const TileName tile = may_ping_pong && std::string_view(label) == "ping_pong" ? TileName::ping_pong : usual;
    return candidate(p, tile, smaller(larger(splits, 1), most_splits), is_hopper && cluster == 2 ? 2 : 1);
  }
  const int cluster = is_hopper && p.m > tile_shape(usual).m ? 2 : 1;
  Plan best = candidate(p, usual, 1, cluster);
  const int64_t filling = items_in_wave(gpu, best) / gemm::Tiling(p, best).items();
  const auto consider = [&](const Plan& plan) {
    if (estimate(gpu, p, plan) < estimate(gpu, p, best)) best = plan;
  };
  if (may_ping_pong) consider(candidate(p, TileName::ping_pong, 1, cluster));
  for (int splits = 2; splits <= smaller(2 * filling + 1, most_splits / kFewestStagesPerSplit); ++splits)
    consider(candidate(p, usual, splits, cluster));
  return best;
}

int64_t workspace_size(const gemm::Problem& p, const Plan& plan) { return partial_products(p, plan); }

void run(const Gpu& gpu, const gemm::Task& task, const Scaling& scaling) {
  const auto& [whole, plan, workspace] = task;
  if (!plan.is_split_k) return launch_tiles(gpu, whole, plan, scaling);

  gemm::Problem p = whole;
  Scaling unmeasured{scaling.a, scaling.b, {}, scaling.promotion_stages};
  p.epilogue = {.outputs = {workspace}, .dtype = DType::f32, .stride = p.n};
  launch_tiles(gpu, p, plan, unmeasured);
  if (whole.epilogue.chain.is_gated) {
    gemm::Extension of_up = p.extension ? *p.extension : gemm::Extension{};
    p.b = p.b_up, of_up.b = of_up.b_up, unmeasured.b = scaling.b_up;
    if (p.extension) p.extension = &of_up;
    p.epilogue.outputs[0] = static_cast<float*>(workspace) + partial_products(whole, plan) / 2;
    launch_tiles(gpu, p, plan, unmeasured);
  }
  gemm::launch_split_k_reduce(gpu, whole, {.products = workspace, .splits = plan.splits});
  for (int i = 0; i < kMostMeasured; ++i) {
    const Buffer output{whole.epilogue.outputs[i], whole.epilogue.dtype};
    if (scaling.measured[i]) measure(gpu, output, p.m, p.n, scaling.measured[i]);
  }
}

}  // namespace fastops::float8
