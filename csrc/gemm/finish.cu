// The second kernel of a deferred plan: adds the splits of k, in a fixed order, and runs the epilogue.
//
// A thread takes four adjacent outputs. Bound by L2, where the partial products still lie.
#include "common/column_sum.cuh"
#include "gemm/fusion.cuh"
#include "gemm/kernels.h"

namespace fastops::gemm {

constexpr int kFinishThreads = 256;

template <typename A, typename Function>
__global__ void __launch_bounds__(kFinishThreads)
    finish_kernel(const __grid_constant__ Problem p, const A* partial, int splits) {
  using Values = Vec<A, 4>;
  const Epilogue& e = p.epilogue;
  const uint64_t vectors = ceil_div(p.n, 4), thread = uint64_t{blockIdx.x} * kFinishThreads + threadIdx.x;
  const int64_t rows = p.matrices() * p.m, row = thread / vectors, col = (thread - row * vectors) * 4;
  ptx::await_previous_kernel();
  if (row >= rows) return;
  const int count = smaller(p.n - col, 4);

  const auto total_from = [&](int first_split) {
    Values total = {};
    for (int split = 0; split < splits; split += 4) {
      Packed<A, 4> loaded[4];
  FASTOPS_UNROLL
      for (int i = 0; i < 4; ++i) {
        loaded[i] = load_packed<4>(partial + ((first_split + split + i) * rows + row) * p.n + col, split + i < splits ? count : 0);
      }
      FASTOPS_UNROLL
      for (int i = 0; i < 4; ++i) total += loaded[i].unpack();
    }
    return total;
  };
  const auto read_four = [&](Buffer buffer, int64_t offset) {
    return with_pointer<A>(buffer, [&](const auto* data) { return load<4>(data + offset, count); });
  };

  Values z = total_from(0), up = {}, inputs[2] = {}, outputs[Function::kOutputs];
  if (Function::kGated) up = total_from(splits);
  if (e.bias) z += read_four(e.bias, col);
  const int64_t offset = row * e.stride + col;
  FASTOPS_UNROLL
  for (int i = 0; i < Function::kInputs; ++i) inputs[i] = read_four({const_cast<void*>(e.inputs[i]), e.dtype}, offset);
  FASTOPS_UNROLL
  for (int j = 0; j < 4; ++j) {
    const auto result = Function::template apply<A>(z[j], up[j], inputs[0][j], inputs[1][j]);
    FASTOPS_UNROLL
    for (int i = 0; i < Function::kOutputs; ++i) outputs[i][j] = result[i];
  }
  FASTOPS_UNROLL
  for (int i = 0; i < Function::kOutputs; ++i) {
    if (e.outputs[i]) with_pointer<A>({e.outputs[i], e.dtype}, [&](auto* out) { store(out + offset, outputs[i], count); });
  }
}

void launch_finish(const Gpu& gpu, const Problem& p, const void* partial, int splits) {
  const LaunchShape shape{.blocks = ceil_div(p.matrices() * p.m * ceil_div(p.n, 4), kFinishThreads), .threads = kFinishThreads, .starts_early = true};
  with_fusion<true>(p.epilogue, [&]<typename Function>(Function) {
    if (p.dtype == DType::f64) {
      launch(finish_kernel<double, Function>, gpu, shape, p, static_cast<const double*>(partial), splits);
    } else {
      launch(finish_kernel<float, Function>, gpu, shape, p, static_cast<const float*>(partial), splits);
    }
  });
}

void launch_row_sum_finish(const Gpu& gpu, Buffer partial, Buffer out, int64_t shares, int64_t m) {
  (partial.dtype == DType::f64 ? launch_column_sum<double> : launch_column_sum<float>)(gpu, {partial, out, 1, shares, m});
}

}  // namespace fastops::gemm
