// Chooses the tile, the split of k and the cluster: the candidate with the fewest estimated clocks.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <span>

#include "common/plan_cache.h"
#include "gemm/planning.h"
#include "gemm/scheduler.h"

namespace fastops::gemm {
namespace {

// Clocks for one tile, fitted to `python -m benchmarks.gemm_plans` on an H100.
struct TileCost {
  const char* label;
  TileName name;
  int resident;  // blocks that share a multiprocessor, and its tensor cores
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
// A stage takes as long in TF32. These are not fitted: they are the same, with epilogues that move twice the bytes.
constexpr TileCost kTf32Costs[] = {
    {"wide",      TileName::wide,           1, 1024, 5600},
    {"ping_pong", TileName::tf32_ping_pong, 1,  550, 5300},
    {"medium",    TileName::medium,         1,  550, 3400},
    {"thin",      TileName::thin,           1,  250, 1400},
};
constexpr TileCost kSm80Costs[] = {{"sm80", TileName::sm80, 2, 1750, 4000}};
constexpr TileCost kSimtCosts[] = {{"simt", TileName::simt, 2, 5000, 4000}};
constexpr TileCost kSkinnyCosts[] = {{"skinny", TileName::skinny, 2, 200, 2000}};
// clang-format on
constexpr double kReduceBytesPerClock = 2000;
// Multicast saves traffic in every stage, and couples the two blocks at every tile.
constexpr double kClusterStageFactor = 0.98, kClusterTileClocks = 150;
constexpr int kFewestStagesPerSplit = 4, kMostSplitWaves = 4;

using Costs = std::span<const TileCost>;

Costs costs_of(Path path, DType dtype) {
  if (path == Path::sm90) return dtype == DType::f32 ? Costs(kTf32Costs) : Costs(kSm90Costs);
  return path == Path::sm80 ? Costs(kSm80Costs) : Costs(kSimtCosts);
}

// Where a multiprocessor holds fewer blocks, each has more of it.
TileCost on_card(const Gpu& gpu, TileCost cost) {
  if (cost.name != TileName::sm80) return cost;
  const int blocks = sm80_residency(gpu).blocks;
  return {cost.label, cost.name, blocks, cost.per_stage * blocks / cost.resident, cost.epilogue};
}

bool can_fuse(const ProblemShape& p, TileName tile) {
  if (!p.chain.runs_on(tile)) return false;
  // On tensor cores, the long chains have no code for ragged rows, which would stand between their panels and cost
  // cache misses.
  return p.chain.is_basic || tile == TileName::skinny || (p.output_dtype == p.dtype && p.has_dense_aligned_rows);
}

bool suits_skinny(const ProblemShape& p) {
  const bool has_whole_vectors = size_of(p.dtype) == 2 && !p.has_transposed_operand && p.k % 8 == 0;
  return has_whole_vectors && !p.is_extended && p.m <= tile_shape(TileName::skinny).m && p.k >= 512;
}

Plan candidate(const ProblemShape& p, TileName name, int splits, int cluster) {
  return {name, splits, cluster, splits > 1 || !can_fuse(p, name)};
}

// Summed in one run, an exact matrix-vector product would be less accurate than torch's, which adds in a tree. Its
// partial products are small, so it is split freely.
Plan exact_vector_plan(const ProblemShape& p) {
  const int64_t run = larger(int64_t(std::sqrt(p.k)), 64);
  return candidate(p, TileName::simt, ceil_div(p.k, run), 1);
}

double estimate(const Gpu& gpu, const ProblemShape& p, const Plan& plan, const TileCost& cost) {
  const Tiling tiling(p, plan);
  const double waves = ceil_div(tiling.items(), cost.resident * gpu.multiprocessors / plan.cluster);
  double mainloop = ceil_div(tiling.k_stages, plan.splits) * cost.per_stage;
  if (plan.cluster > 1) mainloop = mainloop * kClusterStageFactor + kClusterTileClocks;
  const bool moves_more = plan.is_split_k || p.output_dtype != p.dtype || !p.is_plain;
  const double epilogue = cost.epilogue * (moves_more ? 2 : 1);

  // Ping-pong runs each epilogue beside the next mainloop, so only the longer of them counts.
  double clocks = tile_shape(plan.tile).ping_pong
                      ? mainloop + (waves - 1) * larger(mainloop, 0.75 * epilogue) + epilogue
                      : waves * (mainloop + epilogue);
  if (!plan.is_split_k) return clocks;
  if (p.chain.is_gated) clocks *= 2;
  const double bytes = 4.0 * (workspace_size(p, plan) + p.matrices * p.m * p.n);
  return clocks + kLaunchClocks + bytes / kReduceBytesPerClock;
}

// FASTOPS_GEMM_PLAN=TILE,SPLITS,CLUSTER replaces the choice, if the path has that tile.
bool forced_plan(const ProblemShape& p, Costs costs, Plan& plan) {
  const char* setting = plan_setting();
  if (!*setting) return false;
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
    plan = candidate(p, cost.name, smaller(splits, stages), tile_shape(cost.name).consumers ? cluster : 1);
    return true;
  }
  return false;
}

struct Choice {
  Plan plan;
  double clocks = 0;  // 0 if it was not chosen by them
};

Choice choose(const Gpu& gpu, const ProblemShape& p, Path path) {
  Costs costs = costs_of(path, p.dtype);
  Choice best{};
  if (forced_plan(p, costs, best.plan)) return best;
  if (path == Path::simt && smaller(p.m, p.n) == 1 && p.k > 0) return {exact_vector_plan(p)};
  if (path != Path::simt && suits_skinny(p)) costs = kSkinnyCosts;

  const auto consider = [&](const Plan& plan, const TileCost& cost) {
    const double clocks = estimate(gpu, p, plan, cost);
    if (best.clocks == 0 || clocks < best.clocks) best = {plan, clocks};
  };
  for (const TileCost& fitted : costs) {
    const TileCost cost = on_card(gpu, fitted);
    const TileShape tile = tile_shape(cost.name);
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

std::pair<Plan, Plan> choose_both(const Gpu& gpu, const ProblemShape& first, Path first_path,
                                  const ProblemShape& second, Path second_path) {
  const Choice one = choose(gpu, first, first_path), other = choose(gpu, second, second_path);
  std::pair best{one.plan, other.plan};
  double fewest = one.clocks + other.clocks;
  const auto is_large = [](const Choice& choice) {
    return choice.clocks > 0 && tile_shape(choice.plan.tile).consumers > 1;
  };
  if (!is_large(one) || !is_large(other)) return best;

  // The second takes a single wave, on about its share of the multiprocessors.
  const auto work = [](const ProblemShape& p) { return double(p.m) * p.n * p.k; };
  const double share = gpu.multiprocessors * work(second) / (work(first) + work(second));
  for (const TileCost& cost : costs_of(second_path, second.dtype)) {
    if (tile_shape(cost.name).consumers < 2) continue;
    const Tiling tiling(second, {cost.name, 1, 2});
    const int splits = smaller(std::lround(share / (2 * tiling.items())), tiling.k_stages / kFewestStagesPerSplit);
    Gpu rest = gpu;
    rest.multiprocessors -= 2 * tiling.items() * splits;
    if (splits < 1 || rest.multiprocessors < 2) continue;
    const Plan beside = candidate(second, cost.name, splits, 2);
    Choice choice = choose(rest, first, first_path);
    choice.plan.multiprocessors = rest.multiprocessors;
    const double clocks = larger(choice.clocks, estimate(gpu, second, beside, cost)) + kLaunchClocks;
    if (clocks < fewest) best = {choice.plan, beside}, fewest = clocks;
  }
  return best;
}

}  // namespace

Plan make_plan(const Gpu& gpu, const ProblemShape& p, Path path) {
  const auto make = [&] { return choose(gpu, p, path).plan; };
  return *plan_setting() ? make() : cached_plan(make, p, path, gpu.multiprocessors, gpu.shared_bytes);
}

std::pair<Plan, Plan> make_plans(const Gpu& gpu, const ProblemShape& first, Path first_path, const ProblemShape& second,
                                 Path second_path) {
  const auto make = [&] { return choose_both(gpu, first, first_path, second, second_path); };
  return *plan_setting()
             ? make()
             : cached_plan(make, first, first_path, second, second_path, gpu.multiprocessors, gpu.shared_bytes);
}

}  // namespace fastops::gemm
