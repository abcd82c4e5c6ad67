// The GEMM's portable mainloop, on groups. Bound by the FMA units: 2 * m * n * k operations over all the groups.
#include "common/runtime/launch.cuh"
#include "gemm/simt.cuh"
#include "moe/scheduler.cuh"

namespace fastops::moe {

using gemm::Access;

// A's rows lie along m, or along k if it is transposed. Each is looked up as it is loaded.
template <typename T>
class GatherLoader : public gemm::SimtLoader<T, Access::any> {
 public:
  FASTOPS_DEVICE GatherLoader(const gemm::Operand& a, const GroupedWork& work, int64_t extent, const int* tokens)
      : gemm::SimtLoader<T, Access::any>(a, work, work.m, extent),
        tokens_(tokens),
        row_(work.span.begin),
        col_(a.transposed ? work.m : 0) {}

  FASTOPS_DEVICE void fetch(int depth) {
    const gemm::Operand& a = this->operand_;
    const int64_t row_stride = a.transposed ? a.k_stride : a.outer_stride;
    each_index<GatherLoader::kVectors>([&](int v) {
      const int down = a.transposed ? this->k(v) : this->outer(v), across = a.transposed ? this->outer(v) : this->k(v);
      const int row = this->exists(v, depth) ? source_row(tokens_, row_ + down) : 0;
      this->hold(v, static_cast<const T*>(a.data) + row * row_stride + col_ + across, depth);
    });
    (a.transposed ? row_ : col_) += gemm::kDepth<T>;
  }

 private:
  const int* tokens_;
  int64_t row_, col_;
};

template <typename T, Grouping kGrouping>
__global__ void __launch_bounds__(gemm::kThreads, 1)
    grouped_simt_kernel(const __grid_constant__ GroupedJob<kGrouping> job, const int* tokens, bool transposes_output) {
  using A = Accumulator<T>;
  constexpr bool kByRows = kGrouping == Grouping::rows;
  __shared__ gemm::SimtTile<T> a_tiles[2], b_tiles[2];
  const GroupedWork work = job.scheduler.work(blockIdx.x);
  if (kByRows && work.span.begin == work.span.end) return;
  const auto& of_group = job_of_group<T>(job, work.span);
  const gemm::Problem& p = of_group.p;
  const int64_t end = kByRows ? work.span.end : p.m;
  GatherLoader<T> a(p.a, work, end, tokens);
  gemm::SimtLoader<T, Access::any> b(p.b, work, work.n, p.n);
  const gemm::SimtPatches<T> patches;
  Vec<A, 4> accumulators[8][2] = {};
  // Summed in one run, float32 would be less accurate than torch's, which splits k. So every other stage moves the
  // sums to their totals, and leaves behind what that addition rounds away (Kahan, 1965).
  constexpr bool kCompensates = std::is_same_v<T, float>;
  Vec<A, 4> totals[8][2] = {};
  patches.multiply(accumulators, a, b, p.k, a_tiles, b_tiles, [&](const auto& stage) FASTOPS_INLINE {
    if (!kCompensates || &stage != a_tiles) return;
    each_index<64>([&](int i) {
      A &sum = accumulators[i / 8][i / 4 % 2][i % 4], &total = totals[i / 8][i / 4 % 2][i % 4];
      const A before = total;
      total += sum;
      sum = isfinite(total) ? sum - (total - before) : 0;
    });
  });
  if (kCompensates) each_index<16>([&](int i) { accumulators[i / 2][i % 2] += totals[i / 2][i % 2]; });

  const gemm::Epilogue& e = p.epilogue;
  const gemm::Bias bias = job.scheduler.bias_of(p, work);
  const int64_t corner = kByRows ? 0 : work.matrix * (transposes_output ? p.n : p.m) * e.stride;
  const int64_t row_stride = transposes_output ? 1 : e.stride, col_stride = transposes_output ? e.stride : 1;
  patches.each_row(accumulators, work, [&](Vec<A, 4> z, int64_t row, int64_t col) FASTOPS_INLINE {
    if (row >= end || col >= p.n) return;
    const int count = smaller(p.n - col, 4);
    gemm::add_bias(bias, false, z, col, count);
    with_pointer<A>({e.outputs[0], e.dtype}, [&](auto* out) {
      store(out + corner + row * row_stride + col * col_stride, z, count, col_stride);
    });
  });
}

template <Grouping kGrouping>
static void launch_blocks(const Gpu& gpu, const GroupedTask& task) {
  const auto job = job_of<kGrouping>(task);
  with_float_type(job.p.dtype, [&]<typename T>(T) {
    launch(grouped_simt_kernel<T, kGrouping>, gpu, {.blocks = job.scheduler.items(), .threads = gemm::kThreads}, job,
           task.grouped.tokens, task.grouped.transposes_output);
  });
}

void launch_simt(const Gpu& gpu, const GroupedTask& task) {
  (task.grouped.grouping == Grouping::rows ? launch_blocks<Grouping::rows> : launch_blocks<Grouping::depth>)(gpu, task);
}

}  // namespace fastops::moe
