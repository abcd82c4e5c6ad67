// The portable GEMM's kernel. Its mainloop is in simt.cuh.
#include <utility>

#include "common/runtime/launch.cuh"
#include "gemm/kernels.h"
#include "gemm/row_epilogue.cuh"
#include "gemm/simt.cuh"

namespace fastops::gemm {

template <typename A>
FASTOPS_DEVICE void finish_patch_row(const Problem& p, Vec<A, 4> z, int64_t matrix, int64_t row, int64_t col) {
  if (row >= p.m || col >= p.n) return;
  with_chain(p.epilogue, [&]<typename Chain>(const Chain& chain) FASTOPS_INLINE {
    if constexpr (Chain::is_compiled_for(TileName::simt))
      finish_row<A, 4>(p, chain, matrix * p.m + row, col, [&](bool, int64_t, int) { return z; });
  });
}

template <typename T, Access kAccessA, Access kAccessB>
__global__ void __launch_bounds__(kThreads, kAccessA == Access::any ? 1 : 2)
    simt_kernel(const __grid_constant__ Job job) {
  using A = Accumulator<T>;
  __shared__ SimtTile<T> a_tiles[2], b_tiles[2];
  __shared__ double row_sums[kSide];
  const Problem& p = job.p;
  __shared__ Work work;  // The mainloop has no registers to spare for it.
  if (threadIdx.x == 0) work = job.scheduler.work(blockIdx.x);
  __syncthreads();
  SimtLoader<T, kAccessA> a(p.a, work, work.m, p.m);
  SimtLoader<T, kAccessB> b(p.b, work, work.n, p.n);
  const SimtPatches<T> patches;
  const bool sums_rows = kAccessA != Access::along_k && p.row_sums && work.column == 0 && threadIdx.x < kSide;
  if (sums_rows) row_sums[threadIdx.x] = 0;

  // How much of k this split has yet to multiply.
  const int64_t depth = smaller(int64_t{work.k_end} * kDepth<T>, p.k) - int64_t{work.k_begin} * kDepth<T>;
  Vec<A, 4> accumulators[8][2] = {};
  patches.multiply(accumulators, a, b, depth, a_tiles, b_tiles, [&](const SimtTile<T>& a_tile) FASTOPS_INLINE {
    if (sums_rows)
      row_sums[threadIdx.x] += Vec<A, kDepth<T>>::from([&](int k) { return a_tile.values[k][threadIdx.x]; }).sum();
  });

  if (sums_rows && work.m + threadIdx.x < p.m)
    write<A>(p.row_sums, work.share * p.m + work.m + threadIdx.x, row_sums[threadIdx.x]);
  patches.each_row(accumulators, work, [&](const Vec<A, 4>& z, int64_t row, int64_t col) FASTOPS_INLINE {
    finish_patch_row(p, z, work.matrix, row, col);
  });
}

static bool has_float_vectors(const Operand& operand, int64_t outers, int64_t k) {
  const auto [along, across] = operand.transposed ? std::pair(operand.outer_stride, operand.k_stride)
                                                  : std::pair(operand.k_stride, operand.outer_stride);
  const int64_t steps =
      across | operand.batch_strides[0] | operand.batch_strides[1] | (operand.transposed ? outers : k);
  return along == 1 && steps % 4 == 0 && reinterpret_cast<uintptr_t>(operand.data) % 16 == 0;
}

void launch_simt(const Gpu& gpu, const Job& job) {
  const Problem& p = job.p;
  const LaunchShape shape{.blocks = job.scheduler.items(), .threads = kThreads};
  // Only float32 is worth four more kernels.
  if (p.dtype == DType::f32 && has_float_vectors(p.a, p.m, p.k) && has_float_vectors(p.b, p.n, p.k)) {
    void (*const kernels[2][2])(Job) = {{simt_kernel<float, Access::along_k, Access::along_k>,
                                         simt_kernel<float, Access::along_k, Access::along_outer>},
                                        {simt_kernel<float, Access::along_outer, Access::along_k>,
                                         simt_kernel<float, Access::along_outer, Access::along_outer>}};
    return launch(kernels[p.a.transposed][p.b.transposed], gpu, shape, job);
  }
  with_float_type(p.dtype, [&]<typename T>(T) { launch(simt_kernel<T, Access::any, Access::any>, gpu, shape, job); });
}

}  // namespace fastops::gemm
