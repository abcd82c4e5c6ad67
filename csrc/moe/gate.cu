// The gate as a pass of its own, for the products whose epilogue cannot run it. A warp takes a row. Bound by memory.
#include "common/reduce.cuh"
#include "common/runtime/launch.cuh"
#include "moe/gate.cuh"
#include "moe/moe.h"

namespace fastops::moe {

constexpr int kThreads = 256, kWarps = kThreads / kWarpSize;

template <typename T>
__global__ void __launch_bounds__(kThreads, 2)
    expert_gate_kernel(const __grid_constant__ Gate gate, Groups groups, Rows grad_hidden) {
  using Vector = GateVector<T, false>;
  using A = Accumulator<T>;
  const int row = blockIdx.x * kWarps + threadIdx.y;
  ptx::await_previous_kernel();
  if (row >= smaller(groups.ends[groups.count - 1], groups.rows)) return;
  const bool is_forward = gate.pass == GatePass::forward;
  const A weight = is_forward ? 1 : gate.weights.as<A>()[row];
  A dot = 0;
  for (int col = threadIdx.x * Vector::kSize; col < gate.width; col += kWarpSize * Vector::kSize) {
    const Vector vector{gate, row, col};
    const auto preactivations = vector.load_preactivations();
    if (is_forward) {
      vector.forward(preactivations);
    } else {
      dot +=
          vector.backward(preactivations, load<Vector::kSize>(grad_hidden.at<T>(row, col), gate.width - col), weight);
    }
  }
  dot = reduce_lanes<Sum>(dot);
  if (gate.dots && threadIdx.x == 0) *gate.dots.at<A>(row) = dot;
}

void run_gate(const Gpu& gpu, const Gate& gate, const Groups& groups, const Rows& grad_hidden, DType dtype) {
  if (groups.count == 0) return;
  const LaunchShape shape{.blocks = ceil_div(int64_t{groups.rows}, kWarps),
                          .threads = kWarpSize,
                          .thread_rows = kWarps,
                          .starts_early = true};
  with_float_type(dtype, [&]<typename T>(T) { launch(expert_gate_kernel<T>, gpu, shape, gate, groups, grad_hidden); });
}

}  // namespace fastops::moe
