// The second kernel of a plan: adds the splits of k and runs the epilogue, and adds the shares of the row sums. The
// order of both is fixed.
//
// A thread takes four adjacent outputs, and a warp four row sums. Bound by L2, where the partial results still lie.
#include "common/memory.cuh"
#include "common/reduce.cuh"
#include "common/runtime/launch.cuh"
#include "gemm/fusion.cuh"
#include "gemm/kernels.h"

namespace fastops::gemm {

constexpr int kFinishThreads = 256, kRowSumsPerBlock = 4 * kFinishThreads / kWarpSize;

template <typename A>
FASTOPS_DEVICE void add_row_sums(const Problem& p, const Partials& partials) {
  const int64_t row = int64_t{blockIdx.x} * kRowSumsPerBlock + threadIdx.x / kWarpSize * 4;
  const int lane = threadIdx.x % kWarpSize, count = smaller(p.m - row, 4);
  // As doubles, so that a sum which cancels is still right to its last place.
  Vec<double, 4> total = {};
  for (int64_t share = lane; share < partials.shares; share += kWarpSize) {
    const auto part = load<4>(static_cast<const A*>(partials.row_sums) + share * p.m + row, count);
    total += Vec<double, 4>::from([&](int i) { return part[i]; });
  }
  const auto rounded = Vec<A, 4>::from([&](int i) { return A(reduce_lanes<Sum>(total[i])); });
  if (lane == 0) with_pointer<A>(p.row_sums, [&](auto* out) { store(out + row, rounded, count); });
}

template <typename A, typename Function>
__global__ void __launch_bounds__(kFinishThreads)
    finish_kernel(const __grid_constant__ Problem p, Partials partials, unsigned row_sum_blocks) {
  using Values = Vec<A, 4>;
  const Epilogue& e = p.epilogue;
  const A* partial = static_cast<const A*>(partials.products);
  const int splits = partials.splits;
  const uint64_t vectors = ceil_div(p.n, 4),
                 thread = uint64_t{blockIdx.x - row_sum_blocks} * kFinishThreads + threadIdx.x;
  const int64_t rows = p.matrices() * p.m, row = thread / vectors, col = (thread - row * vectors) * 4;
  ptx::await_previous_kernel();
  if (blockIdx.x < row_sum_blocks) return add_row_sums<A>(p, partials);
  if (row >= rows) return;
  const int count = smaller(p.n - col, 4);

  const auto total_from = [&](int first_split) {
    Values total = {};
    for (int split = 0; split < splits; split += 4) {
      Packed<A, 4> loaded[4];
      FASTOPS_UNROLL
      for (int i = 0; i < 4; ++i) {
        loaded[i] = load_packed<4>(partial + ((first_split + split + i) * rows + row) * p.n + col,
                                   split + i < splits ? count : 0);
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
    if (e.outputs[i])
      with_pointer<A>({e.outputs[i], e.dtype}, [&](auto* out) { store(out + offset, outputs[i], count); });
  }
}

void launch_finish(const Gpu& gpu, const Problem& p, const Partials& partials) {
  const int64_t row_sum_blocks = partials.shares ? ceil_div(p.m, kRowSumsPerBlock) : 0;
  const int64_t vectors = partials.splits ? p.matrices() * p.m * ceil_div(p.n, 4) : 0;
  const LaunchShape shape{
      .blocks = row_sum_blocks + ceil_div(vectors, kFinishThreads), .threads = kFinishThreads, .starts_early = true};
  with_fusion<true>(p.epilogue, [&]<typename Function>(Function) {
    launch(p.dtype == DType::f64 ? finish_kernel<double, Function> : finish_kernel<float, Function>, gpu, shape, p,
           partials, row_sum_blocks);
  });
}

}  // namespace fastops::gemm
