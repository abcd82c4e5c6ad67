// Chooses the tile, the split of k and the cluster: the candidate with the fewest estimated clocks.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <span>

#include "gemm/schedule.h"

namespace fastops::gemm {
namespace {

// Clocks for one tile, fitted to `python -m benchmarks.gemm_plans` on an H100.
struct TileCost {
  const char* label;
  TileName name;
  int resident;  // blocks that share a multiprocessor
  double per_stage, epilogue;
};

// clang-format off
constexpr TileCost kSm90Costs[] = {
    {"wide",      TileName::wide,      1, 1024, 2800},
    {"ping_pong", TileName::ping_pong, 1,  785, 4000},
    {"square",    TileName::square,    1, 1165, 2800},
    {"medium",    TileName::medium,    1,  550, 1700},
    {"thin",      TileName::thin,      1,  250,  700},
};
constexpr TileCost kSm80Costs[] = {{"sm80", TileName::sm80, 2, 1750, 4000}};
constexpr TileCost kSimtCosts[] = {{"simt", TileName::simt, 2, 5000, 4000}};
constexpr TileCost kSkinnyCosts[] = {{"skinny", TileName::skinny, 2, 200, 2000}};
// clang-format on
constexpr double kFinishLaunchClocks = 3000, kFinishBytesPerClock = 2000;
// Multicast saves traffic in every stage, and couples the two blocks at every tile.
constexpr double kClusterStageFactor = 0.98, kClusterTileClocks = 150;
constexpr int kFewestStagesPerSplit = 4, kMostSplitWaves = 4;

bool can_fuse(const Problem& p, const TileShape& tile) {
  const Epilogue& e = p.epilogue;
  if (e.fusion == Fusion::none || e.fusion == Fusion::residual) return true;
  // The long fusions have no code for ragged rows, which would stand between their panels and cost cache misses.
  return tile.fuses_all && e.dtype == p.dtype && e.stride == p.n && e.has_aligned_rows();
}

bool suits_skinny(const Problem& p) {
  const bool has_whole_vectors = size_of(p.dtype) == 2 && !p.a.transposed && !p.b.transposed && p.k % 8 == 0;
  return has_whole_vectors && p.m <= shape_of(TileName::skinny).m && p.k >= 512;
}

Plan candidate(const Problem& p, TileName name, int splits, int cluster) {
  return {name, splits, cluster, splits > 1 || !can_fuse(p, shape_of(name))};
}

// Summed in one run, an exact matrix-vector product would be less accurate than torch's, which adds in a tree. Its
// partial products are small, so it is split freely.
Plan exact_vector_plan(const Problem& p) {
  const int64_t run = larger(int64_t(std::sqrt(p.k)), 64);
  return candidate(p, TileName::simt, ceil_div(p.k, run), 1);
}

double estimate(const Gpu& gpu, const Problem& p, const Plan& plan, const TileCost& cost) {
  const Tiling tiling(p, plan);
  const double waves = ceil_div(tiling.items(), cost.resident * gpu.multiprocessors / plan.cluster);
  double mainloop = ceil_div(tiling.k_stages, plan.splits) * cost.per_stage;
  if (plan.cluster > 1) mainloop = mainloop * kClusterStageFactor + kClusterTileClocks;
  const bool moves_more = plan.deferred || p.epilogue.dtype != p.dtype || p.epilogue.fusion != Fusion::none;
  const double epilogue = cost.epilogue * (moves_more ? 2 : 1);

  // Ping-pong runs each epilogue beside the next mainloop, so only the longer of them counts.
  double clocks = shape_of(plan.tile).ping_pong ? mainloop + (waves - 1) * larger(mainloop, 0.75 * epilogue) + epilogue
                                                : waves * (mainloop + epilogue);
  if (!plan.deferred) return clocks;
  if (p.epilogue.fusion == Fusion::gate) clocks *= 2;
  const double bytes = 4.0 * (workspace_size(p, plan) + p.matrices() * p.m * p.n);
  return clocks + kFinishLaunchClocks + bytes / kFinishBytesPerClock;
}

// FASTOPS_GEMM_PLAN=TILE,SPLITS,CLUSTER replaces the choice, if the path has that tile.
bool forced_plan(const Problem& p, std::span<const TileCost> costs, Plan& plan) {
  const char* setting = std::getenv("FASTOPS_GEMM_PLAN");
  if (!setting || !*setting) return false;
  char label[16];
  int splits, cluster;
  if (std::sscanf(setting, "%15[^,],%d,%d", label, &splits, &cluster) != 3 || splits < 1 || cluster < 1 ||
      cluster > 2) {
    throw std::invalid_argument(std::string("fastops: FASTOPS_GEMM_PLAN is '") + setting +
                                "'; expected TILE,SPLITS,CLUSTER, as in wide,1,2");
  }
  for (const TileCost& cost : costs) {
    if (std::strcmp(label, cost.label) != 0) continue;
    const int64_t stages = larger(ceil_div(p.k, depth_of(cost.name, p.dtype)), 1);
    plan = candidate(p, cost.name, smaller(splits, stages), shape_of(cost.name).consumers ? cluster : 1);
    return true;
  }
  return false;
}

struct Choice {
  Plan plan;
  double clocks = 0;  // 0 if it was not chosen by them
};

Choice choose(const Gpu& gpu, const Problem& p, Path path) {
  using Costs = std::span<const TileCost>;
  Costs costs = path == Path::sm90 ? Costs(kSm90Costs) : path == Path::sm80 ? Costs(kSm80Costs) : Costs(kSimtCosts);
  Choice best{};
  if (forced_plan(p, costs, best.plan)) return best;
  if (path == Path::simt && smaller(p.m, p.n) == 1 && p.k > 0) return {exact_vector_plan(p)};
  if (path != Path::simt && suits_skinny(p)) costs = kSkinnyCosts;

  const auto consider = [&](const Plan& plan, const TileCost& cost) {
    const double clocks = estimate(gpu, p, plan, cost);
    if (best.clocks == 0 || clocks < best.clocks) best = {plan, clocks};
  };
  for (const TileCost& cost : costs) {
    const TileShape tile = shape_of(cost.name);
    for (int cluster = 1; cluster <= (tile.consumers > 1 && p.m > tile.m ? 2 : 1); ++cluster) {
      const Plan unsplit = candidate(p, cost.name, 1, cluster);
      consider(unsplit, cost);
      // The only splits worth a look are those that fill a whole number of waves.
      const Tiling tiling(p, unsplit);
      const int64_t per_wave = cost.resident * gpu.multiprocessors / cluster;
      for (int waves = 1; waves <= kMostSplitWaves; ++waves) {
        const int splits = smaller(waves * per_wave / tiling.items(), tiling.k_stages / kFewestStagesPerSplit);
        if (splits > 1) consider(candidate(p, cost.name, splits, cluster), cost);
      }
    }
  }
  return best;
}

}  // namespace

Plan make_plan(const Gpu& gpu, const Problem& p, Path path) { return choose(gpu, p, path).plan; }

std::pair<Plan, Plan> make_plans(const Gpu& gpu, const Problem& first, Path first_path, const Problem& second,
                                 Path second_path) {
  const Choice one = choose(gpu, first, first_path), other = choose(gpu, second, second_path);
  std::pair best{one.plan, other.plan};
  double fewest = one.clocks + other.clocks;
  const auto is_large = [](const Choice& choice) {
    return choice.clocks > 0 && shape_of(choice.plan.tile).consumers > 1;
  };
  if (!is_large(one) || !is_large(other)) return best;

  // The second takes a single wave, on about its share of the multiprocessors.
  const auto work = [](const Problem& p) { return double(p.m) * p.n * p.k; };
  const double share = gpu.multiprocessors * work(second) / (work(first) + work(second));
  for (const TileCost& cost : kSm90Costs) {
    if (shape_of(cost.name).consumers < 2) continue;
    const Tiling tiling(second, {cost.name, 1, 2});
    const int splits = smaller(std::lround(share / (2 * tiling.items())), tiling.k_stages / kFewestStagesPerSplit);
    Gpu rest = gpu;
    rest.multiprocessors -= 2 * tiling.items() * splits;
    if (splits < 1 || rest.multiprocessors < 2) continue;
    const Plan beside = candidate(second, cost.name, splits, 2);
    Choice choice = choose(rest, first, first_path);
    choice.plan.multiprocessors = rest.multiprocessors;
    const double clocks = larger(choice.clocks, estimate(gpu, second, beside, cost)) + kFinishLaunchClocks;
    if (clocks < fewest) best = {choice.plan, beside}, fewest = clocks;
  }
  return best;
}

}  // namespace fastops::gemm
