// out[row, :] = x[row, :] * row_scales[row] * upstream[row]
//
// The factor of each row of grad_logits goes into the far smaller matrices on either side of the gradient products. A
// thread takes eight adjacent elements. Bound by memory: one read and one write.
#include "common/runtime/launch.cuh"
#include "linear_loss/token.cuh"

namespace fastops::linear_loss {

constexpr int kScaleThreads = 256, kScaleWidth = 8;

template <typename A>
__global__ void __launch_bounds__(kScaleThreads)
    scale_rows_kernel(Buffer out, Buffer x, int64_t rows, int64_t cols, const A* row_scales, Upstream upstream) {
  const uint64_t vectors = ceil_div(cols, kScaleWidth), thread = uint64_t{blockIdx.x} * kScaleThreads + threadIdx.x;
  const int64_t row = thread / vectors, col = (thread - row * vectors) * kScaleWidth, offset = row * cols + col;
  ptx::await_previous_kernel();
  if (row >= rows) return;
  const int count = smaller(cols - col, kScaleWidth);
  const A scale = times_upstream(row_scales[row], upstream, row);
  const auto values = with_pointer<A>(x, [&](const auto* data) { return load<kScaleWidth>(data + offset, count); });
  with_pointer<A>(out, [&](auto* data) { store(data + offset, values * scale, count); });
}

void scale_rows(const Gpu& gpu, Buffer out, Buffer x, int64_t rows, int64_t cols, Buffer row_scales,
                const Upstream& upstream) {
  const LaunchShape shape{.blocks = ceil_div(rows * ceil_div(cols, kScaleWidth), kScaleThreads),
                          .threads = kScaleThreads,
                          .starts_early = true};
  if (row_scales.dtype == DType::f64) {
    launch(scale_rows_kernel<double>, gpu, shape, out, x, rows, cols, row_scales.as<double>(), upstream);
  } else {
    launch(scale_rows_kernel<float>, gpu, shape, out, x, rows, cols, row_scales.as<float>(), upstream);
  }
}

}  // namespace fastops::linear_loss
