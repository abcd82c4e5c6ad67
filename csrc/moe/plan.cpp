// Chooses a grouped product's tile, and launches it. The host knows only the groups' mean size.
#include <string_view>

#include "gemm/planning.h"
#include "moe/kernels.h"

namespace fastops::moe {

using gemm::TileName;

gemm::Plan make_plan(const Gpu& gpu, const GroupedProblem& grouped, Path path) {
  const gemm::Problem& p = grouped.p;
  if (path == Path::simt) return {TileName::simt};
  // wgmma could neither transpose TF32, nor round what cp.async has gathered.
  if (path == Path::sm80 || p.dtype == DType::f32) return {TileName::sm80};

  const bool by_rows = grouped.grouping == Grouping::rows, can_be_wide = grouped.gate.pass == GatePass::none;
  const std::string_view forced = gemm::plan_setting();
  if (forced.starts_with("wide,") || forced.starts_with("ping_pong,")) {
    return {.tile = can_be_wide && forced[0] == 'w' ? TileName::wide : TileName::ping_pong,
            .cluster = forced.ends_with(",2") ? 2 : 1};
  }
  // The clocks are those of the dense GEMM's tiles. Ping-pong hides its epilogue.
  const int64_t mean_rows = grouped.groups.rows / grouped.groups.count;
  const int64_t stages = ceil_div(by_rows ? p.k : mean_rows, 64), epilogue = p.epilogue.dtype == p.dtype ? 2800 : 5600;
  const int64_t wide = ceil_div(p.n, tile_shape(TileName::wide).n) * (1024 * stages + epilogue);
  const int64_t ping_pong = ceil_div(p.n, tile_shape(TileName::ping_pong).n) * larger(785 * stages, epilogue);
  return {.tile = can_be_wide && wide < ping_pong ? TileName::wide : TileName::ping_pong,
          .cluster = (by_rows ? mean_rows : p.m) > kTileRows && gpu.multiprocessors > 1 ? 2 : 1};
}

void run(const Gpu& gpu, const GroupedProblem& grouped, const gemm::Plan& plan, const Span* schedule) {
  const GroupedTask task{grouped, plan, schedule};
  const DType dtype = grouped.p.dtype;
  if (plan.tile == TileName::simt) return launch_simt(gpu, task);
  if (plan.tile == TileName::sm80)
    return with_tensor_core_type(dtype, [&]<typename T>(T) { launch_sm80<T>(gpu, task); });
  with_half_type(dtype, [&]<typename T>(T) { launch_sm90<T>(gpu, task); });
}

}  // namespace fastops::moe
