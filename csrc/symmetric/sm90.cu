// The GEMM's Hopper mainloop on one triangle. Bound by the tensor cores: a little over n * n * k operations.
#include <string_view>

#include "gemm/planning.h"
#include "gemm/sm90.cuh"
#include "symmetric/epilogue.cuh"

namespace fastops::symmetric {

using gemm::TileName;
using Job = gemm::JobWith<gemm::TriangleScheduler>;

// The ping-pong tile that is square, in any dtype.
constexpr TileName kPingPong = TileName::tf32_ping_pong;

template <TileName kTile>
using Operands = gemm::TmaOperands<f16, kTile>;

template <TileName kTile>
__global__ void __launch_bounds__(gemm::Sm90<Operands<kTile>>::kThreadBound, 1)
    symmetric_sm90_kernel(const __grid_constant__ Job job, const __grid_constant__ Operands<kTile> operands,
                          const __grid_constant__ gemm::OutputMaps outputs, Coefficients coefficients) {
  if constexpr (ptx::kHasSm90 && sizeof(operands) > 0) {  // Only a test that depends on a type discards the body.
    gemm::Sm90<Operands<kTile>>::run(job, operands, outputs,
                                     [&](auto& accumulators, const gemm::Strips& at, auto& port) FASTOPS_INLINE {
                                       finish_strips(accumulators, job.p, job.scheduler, coefficients, at, port);
                                     });
  }
}

// The clocks are those of the dense GEMM's tiles, with an epilogue that moves twice the bytes. Ping-pong hides its own.
static gemm::Plan choose_plan(const Gpu& gpu, const gemm::Problem& p) {
  const gemm::Plan wide{.tile = TileName::wide, .cluster = 2}, ping_pong{.tile = kPingPong};
  const std::string_view forced = gemm::plan_setting();
  if (forced.starts_with("wide,")) return wide;
  if (forced.starts_with("ping_pong,")) return {.tile = kPingPong, .cluster = forced.ends_with(",2") ? 2 : 1};
  const auto clocks = [&](const gemm::Plan& plan, int64_t per_stage, int64_t epilogue) {
    const gemm::TriangleScheduler scheduler(p, plan);
    return ceil_div(scheduler.items(), gpu.multiprocessors / plan.cluster) *
           (scheduler.k_stages * per_stage + epilogue);
  };
  return clocks(wide, 1024, 5600) < clocks(ping_pong, 550, 0) ? wide : ping_pong;
}

template <TileName kTile>
static void launch_tiles(const Gpu& gpu, const Job& job, const Coefficients& coefficients) {
  launch(symmetric_sm90_kernel<kTile>, gpu, gemm::Sm90<Operands<kTile>>::launch_shape(gpu, job.scheduler), job,
         Operands<kTile>(gpu, job.p), gemm::OutputMaps(gpu, job), coefficients);
}

void launch_sm90(const Gpu& gpu, const gemm::Problem& p, const Coefficients& coefficients) {
  const gemm::Plan plan = choose_plan(gpu, p);
  const Job job{p, {p, plan}, true};
  (plan.tile == kPingPong ? launch_tiles<kPingPong> : launch_tiles<TileName::wide>)(gpu, job, coefficients);
}

}  // namespace fastops::symmetric
