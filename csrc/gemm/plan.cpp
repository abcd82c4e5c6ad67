// Chooses the path, the tile, the split of k and the cluster: the candidate with the fewest estimated clocks.
#include <cstdio>
#include <cstring>
#include <iterator>

#include "gemm/schedule.h"

namespace fastops::gemm {
namespace {

// Clocks of one multiprocessor, fitted to `python -m benchmarks.gemm_plans` on an H100.
struct TileCost {
  const char* label;
  TileName name;
  double per_stage;
  double epilogue;  // Ping-pong pays it only for a block's last tile.
};

constexpr TileCost kSm90Costs[] = {
    {"wide", TileName::wide, 1024, 2000},     {"ping_pong", TileName::ping_pong, 790, 3000},
    {"square", TileName::square, 1170, 2200}, {"medium", TileName::medium, 580, 1000},
    {"thin", TileName::thin, 250, 500},
};
constexpr TileCost kSm80Cost{"sm80", TileName::sm80, 900, 2000};
constexpr TileCost kSimtCost{"simt", TileName::simt, 2600, 2000};
constexpr double kFinishLaunchClocks = 4000, kFinishBytesPerClock = 1500;
constexpr double kUnclusteredPenalty = 1.04;
constexpr int kMaxSplits = 64;

bool can_fuse(const Problem& p, const TileShape& tile) {
  const Epilogue& e = p.epilogue;
  if (e.fusion == Fusion::none || e.fusion == Fusion::residual) return true;
  return tile.fuses_all && e.dtype == p.dtype;
}

Plan candidate(const Problem& p, TileName name, int splits, int cluster) {
  return {name, splits, cluster, splits > 1 || !can_fuse(p, shape_of(name))};
}

double estimate(const Gpu& gpu, const Problem& p, const Plan& plan, const TileCost& cost) {
  const Schedule schedule(p, plan);
  const double waves = ceil_div(schedule.items(), gpu.multiprocessors / plan.cluster);
  const double mainloop = ceil_div(schedule.k_stages, plan.splits) * cost.per_stage *
                          (plan.cluster > 1 ? 1 : kUnclusteredPenalty);
  const bool wide_output = plan.deferred || p.epilogue.dtype != p.dtype;
  const double epilogue = cost.epilogue * (wide_output ? 2 : 1) * (p.epilogue.fusion == Fusion::none ? 1 : 2);
  double clocks = shape_of(plan.tile).ping_pong
                      ? waves * larger(mainloop, (mainloop + epilogue) / 2) + epilogue
                      : waves * (mainloop + epilogue);
  if (!plan.deferred) return clocks;
  if (p.epilogue.fusion == Fusion::gate) clocks *= 2;
  return clocks + kFinishLaunchClocks +
         (workspace_size(p, plan) + p.matrices() * p.m * p.n) * 4 / kFinishBytesPerClock;
}

// FASTOPS_GEMM_PLAN=TILE,SPLITS,CLUSTER replaces the choice wherever that tile can run the problem.
bool forced_plan(const Problem& p, const TileCost& cost, Plan& plan) {
  const char* setting = std::getenv("FASTOPS_GEMM_PLAN");
  if (!setting || !*setting) return false;
  char label[16];
  int splits, cluster;
  if (std::sscanf(setting, "%15[^,],%d,%d", label, &splits, &cluster) != 3 || splits < 1 || cluster < 1 ||
      cluster > 2) {
    throw std::invalid_argument(std::string("fastops: FASTOPS_GEMM_PLAN is '") + setting +
                                "'; expected TILE,SPLITS,CLUSTER, as in wide,1,2");
  }
  if (std::strcmp(label, cost.label) != 0) return false;
  const int64_t stages = larger(ceil_div(p.k, depth_of(cost.name, p.dtype)), 1);
  plan = candidate(p, cost.name, smaller(splits, stages), shape_of(cost.name).consumers ? cluster : 1);
  return true;
}

}  // namespace

Path path_for(const Gpu& gpu, DType dtype, int64_t k, bool allow_tf32) {
  const Path best = best_path(gpu);
  if (k == 0 || dtype == DType::f64) return Path::simt;
  if (dtype == DType::f32) return allow_tf32 ? smaller(best, Path::sm80) : Path::simt;
  return best;
}

Plan make_plan(const Gpu& gpu, const Problem& p, Path path) {
  const TileCost* costs = path == Path::sm90 ? kSm90Costs : path == Path::sm80 ? &kSm80Cost : &kSimtCost;
  const int count = path == Path::sm90 ? std::size(kSm90Costs) : 1;
  Plan best{};
  double fewest = -1;
  for (const TileCost* cost = costs; cost < costs + count; ++cost) {
    const TileShape tile = shape_of(cost->name);
    if (p.row_sums && tile.row_sum_shares == 0) continue;
    if (forced_plan(p, *cost, best)) break;
    for (int cluster = 1; cluster <= (tile.consumers > 1 && p.m > tile.m ? 2 : 1); ++cluster) {
      const Schedule whole(p, candidate(p, cost->name, 1, cluster));
      // Splitting pays only while the tiles make few waves, and each split keeps several stages.
      const int64_t useful = smaller(whole.k_stages / 4, 4 * gpu.multiprocessors / (whole.items() * cluster));
      for (int splits = 1; splits <= smaller(larger(useful, 1), kMaxSplits); ++splits) {
        const Plan plan = candidate(p, cost->name, splits, cluster);
        const double clocks = estimate(gpu, p, plan, *cost);
        if (fewest < 0 || clocks < fewest) best = plan, fewest = clocks;
      }
    }
  }
  return best;
}

}  // namespace fastops::gemm
