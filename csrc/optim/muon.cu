// Muon's two passes before the Newton-Schulz iteration. The one after it is a rule of step.cu.
//
// The first advances the momentum, and leaves the direction in bfloat16 with its squared norm. The second divides by
// that norm, which brings it into float16's range. Bound by memory: 18 bytes for each float32 parameter.
#include "common/divider.h"
#include "common/reduce.cuh"
#include "optim/table.cuh"

namespace fastops {

template <typename T, typename State>
__global__ void __launch_bounds__(kTableThreads)
    muon_momentum_kernel(const __grid_constant__ Table<kMomentumArrays> table,
                         const __grid_constant__ MomentumSettings s, float* partial) {
  using A = Accumulator<T>;
  constexpr int kWidth = kVectorWidth<T, State>;
  const Chunk<kWidth, kMomentumArrays> chunk(table);
  ptx::await_previous_kernel();
  const A grad_factor = gradient_factor<A>(s.scaling), momentum = s.momentum, rate = 1 - s.momentum;
  const bool skips = is_skipped(s.scaling);
  A total = 0;
  chunk.each([&](int at) {
    Vec<A, kWidth> direction = {};
    if (!skips) {
      const auto gradients = chunk.template load<T>(kMomentumGradient, at);
      Vec<A, kWidth> buffer = chunk.template load<State>(kMomentumBuffer, at).unpack();
      const Vec<A, kWidth> g = gradients.unpack() * grad_factor;
      buffer += (g - buffer) * rate;
      direction = s.nesterov ? g + (buffer - g) * momentum : buffer;
      chunk.template store<State>(kMomentumBuffer, at, buffer);
    }
    total += (direction * direction).sum();
    chunk.store_packed(kDirection, at, pack<bf16>(direction));
  });
  total = reduce_thread_row<Sum>(total);
  if (threadIdx.x == 0) partial[blockIdx.x] = total;
}

// A block for each matrix.
__global__ void __launch_bounds__(kTableThreads)
    muon_norm_kernel(const float* partial, int64_t chunks, float* squares) {
  ptx::await_previous_kernel();
  float total = 0;
#pragma unroll 8
  for (int64_t i = threadIdx.x; i < chunks; i += kTableThreads) total += partial[blockIdx.x * chunks + i];
  total = reduce_thread_row<Sum>(total);
  if (threadIdx.x == 0) squares[blockIdx.x] = total;
}

constexpr int kNormalizeWidth = 8, kNormalizeVectors = 4;

__global__ void __launch_bounds__(kTableThreads)
    muon_normalize_kernel(const __grid_constant__ Normalization p, int64_t vectors, Divider by_row, Divider by_matrix) {
  ptx::await_previous_kernel();
  const int64_t first = int64_t{blockIdx.x} * kTableThreads * kNormalizeVectors + threadIdx.x;
  Packed<bf16, kNormalizeWidth> loaded[kNormalizeVectors];
  float squares[kNormalizeVectors];
  each_index<kNormalizeVectors>([&](int v) {
    int64_t matrix = smaller(first + v * kTableThreads, vectors - 1);
    const int64_t col = int64_t{by_row.split(matrix)} * kNormalizeWidth, row = by_matrix.split(matrix);
    const int count = row < p.rows ? larger(smaller(p.cols - col, kNormalizeWidth), 0) : 0;
    loaded[v] = load_packed<kNormalizeWidth>(p.directions + (matrix * p.rows + row) * p.cols + col, count);
    squares[v] = p.squares[matrix];
  });
  each_index<kNormalizeVectors>([&](int v) {
    const int64_t vector = first + v * kTableThreads;
    const float norm = sqrt(squares[v]), factor = p.scale * fast_reciprocal(norm < p.eps ? p.eps : norm);
    if (vector < vectors) store_aligned(p.out + vector * kNormalizeWidth, pack<f16>(loaded[v].unpack() * factor));
  });
}

void muon_momentum(const Gpu& gpu, const std::vector<Bundle<kMomentumArrays>>& bundles,
                   const MomentumSettings& settings, float* partial, float* squares) {
  int64_t chunks = 0;
  for_each_table(bundles, [&]<typename T>(T, const Table<kMomentumArrays>& table) {
    launch(settings.has_wide_buffers ? muon_momentum_kernel<T, Accumulator<T>> : muon_momentum_kernel<T, T>, gpu,
           {.blocks = table.chunks(), .threads = kTableThreads, .starts_early = true}, table, settings,
           partial + chunks);
    chunks += table.chunks();
  });
  const int64_t matrices = bundles.size();
  launch(muon_norm_kernel, gpu, {.blocks = matrices, .threads = kTableThreads, .starts_early = true}, partial,
         chunks / matrices, squares);
}

void muon_normalize(const Gpu& gpu, const Normalization& p) {
  const int64_t per_row = p.padded_cols / kNormalizeWidth, vectors = p.matrices * p.padded_rows * per_row;
  launch(
      muon_normalize_kernel, gpu,
      {.blocks = ceil_div(vectors, kTableThreads * kNormalizeVectors), .threads = kTableThreads, .starts_early = true},
      p, vectors, Divider(per_row), Divider(p.padded_rows));
}

}  // namespace fastops
