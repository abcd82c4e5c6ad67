// Batch norm's backward, pushed through z = W x. For each channel, with m the mean of x and q = sum(g * (x - m)):
//   grad_gain = rstd * w q^T;  slope = -rstd * grad_gain / pixels
//   grad_z    = gain * rstd * (g - mean(g) + slope * w (x - m))
// and so grad_w = gain * rstd * (q + pixels * slope * covariances), and feedback = the folded weight^T diag(slope) W.
#include "folding/small_product.cuh"

namespace fastops::folding {

constexpr int kChannelsPerBlock = 4, kTurns = kMostInputs / (4 * kWarpSize);

// A warp takes a channel. Bound by latency.
__global__ void __launch_bounds__(kChannelsPerBlock* kWarpSize)
    unfold_gradients_kernel(Unit unit, Fold fold, Gradients grads) {
  const int channel = blockIdx.x * kChannelsPerBlock + threadIdx.y;
  const auto each_four = [&](auto&& visit) FASTOPS_INLINE {
    each_index<kTurns>([&](int turn) FASTOPS_INLINE {
      const int col = 4 * (turn * kWarpSize + threadIdx.x);
      if (col < unit.inputs) visit(turn, col, channel * unit.inputs + col);
    });
  };
  ptx::await_previous_kernel();
  const float sum = grads.sums[channel];
  const float rstd = rsqrt(fold.moments[2 * unit.outputs + channel] / unit.pixels + unit.eps);
  Four centred[kTurns] = {};
  float dot = 0;
  each_four([&](int turn, int col, int place) {
    centred[turn] = four_at(grads.products + place) - four_at(fold.means + col) * sum;
    dot += (centred[turn] * with_pointer<float>(unit.weight, [&](auto* w) { return four_at(w + place); })).sum();
  });
  const float grad_gain = rstd * reduce_lanes<Sum>(dot);
  if (threadIdx.x == 0) {
    if (grads.gain) write(grads.gain, channel, grad_gain);
    if (grads.bias) write(grads.bias, channel, sum);
    grads.slopes[channel] = -rstd * grad_gain / unit.pixels;
  }
  if (!grads.weight) return;
  const float scale = (unit.gain ? read<float>(unit.gain, channel) : 1) * rstd;
  each_four([&](int turn, int, int place) {
    const Four grad = (centred[turn] - four_at(fold.covariances + place) * (rstd * grad_gain)) * scale;
    with_pointer<float>(grads.weight, [&]<typename T>(T* out) { store_aligned(out + place, pack<T>(grad)); });
  });
}

// A block takes four columns of the feedback, as the rows of small_product.cuh.
__global__ void __launch_bounds__(kProductThreads, 1) feedback_kernel(Unit unit, Fold fold, Gradients grads) {
  const int first = blockIdx.x * kBlockRows, inputs = unit.inputs;
  const Columns columns(inputs);
  ptx::await_previous_kernel();
  const Rows feedback = sum_thread_column<kProductThreads>(with_pointer<float>(unit.weight, [&]<typename T>(T* weight) {
    return partial_product(
        unit.outputs,
        [&](int channel) {
          return Term<Packed<T, 4>, Packed<bf16, 4>>{load_aligned<4>(weight + channel * inputs + first),
                                                     load_aligned<4>(fold.weight + channel * inputs + columns.first),
                                                     grads.slopes[channel]};
        },
        [](const auto& term) { return Vec<Four, 2>{term.left.unpack() * term.factor, term.right.unpack()}; });
  }));

  // The offset takes the mean out of both products, as they are rounded.
  Four total{};
  for (int channel = threadIdx.y * blockDim.x + threadIdx.x; channel < unit.outputs; channel += kProductThreads)
    total += four_at(fold.weight + channel * inputs + first) * (grads.sums[channel] / unit.pixels);
  each_index<4>([&](int i) {
    if (!columns.are_final()) return;
    const auto rounded = pack<bf16>(Four::from([&](int row) { return feedback[row][i]; }));
    store_aligned(grads.feedback + (columns.first + i) * inputs + first, rounded);
    total += rounded.unpack() * fold.means[columns.first + i];
  });
  total = sum_thread_column<kProductThreads>(total.map([](float part) { return reduce_thread_row<Sum>(part); }));
  if (threadIdx.x + threadIdx.y == 0) store_aligned(grads.offset + first, pack<float>(total * -1));
}

void unfold(const Gpu& gpu, const Unit& unit, const Fold& fold, const Gradients& grads) {
  launch(unfold_gradients_kernel, gpu,
         {.blocks = unit.outputs / kChannelsPerBlock,
          .threads = kWarpSize,
          .thread_rows = kChannelsPerBlock,
          .starts_early = true},
         unit, fold, grads);
  if (grads.feedback) launch(feedback_kernel, gpu, small_product_shape(unit.inputs, unit.inputs), unit, fold, grads);
}

}  // namespace fastops::folding
