// norm = (sum of |g|^p)^(1/p) over many tensors, and g *= min(1, max_norm / (norm + 1e-6)).
//
// Each block reduces one chunk, and one block then reduces those results in a fixed order. Bound by memory: one read,
// and a further read and write only in steps that do clip.
#include "common/reduce.cuh"
#include "optim/table.cuh"

namespace fastops {

template <typename T, typename Combine>
__global__ void __launch_bounds__(kTableThreads)
    chunk_norm_kernel(const __grid_constant__ Table<1> table, double p, double* partial) {
  using A = Accumulator<T>;
  constexpr int kWidth = kVectorWidth<T>;
  const Chunk<kWidth, 1> chunk(table);
  constexpr int kVectors = kChunkElements / (kTableThreads * kWidth);
  Packed<T, kWidth> loaded[kVectors];
  FASTOPS_UNROLL
  for (int v = 0; v < kVectors; ++v) loaded[v] = chunk.template load<T>(0, (v * kTableThreads + threadIdx.x) * kWidth);

  A total = 0;
  const auto add_terms = [&](auto term) {
    FASTOPS_UNROLL
    for (int i = 0; i < kVectors * kWidth; ++i) {
      total = Combine{}(total, term(fabs(widen(loaded[i / kWidth].get(i % kWidth)))));
    }
  };
  if (p == 2) {
    add_terms([](A size) { return size * size; });
  } else if (p == 1 || std::is_same_v<Combine, MaxOrNan>) {
    add_terms([](A size) { return size; });
  } else {
    add_terms([&](A size) { return exp2(log2(size) * A(p)); });
  }
  total = reduce_thread_row<Combine>(total);
  if (threadIdx.x == 0) partial[blockIdx.x] = total;
}

template <typename Combine>
__global__ void __launch_bounds__(1024)
    total_norm_kernel(const double* partial, int64_t chunks, double p, const float* divisor, Buffer norm) {
  double total = 0;
#pragma unroll 8
  for (int64_t i = threadIdx.x; i < chunks; i += blockDim.x) total = Combine{}(total, partial[i]);
  total = reduce_thread_row<Combine>(total);
  if (threadIdx.x > 0) return;
  if (std::is_same_v<Combine, Sum>) total = p == 2 ? sqrt(total) : pow(total, 1 / p);
  if (divisor) total /= *divisor;
  norm.dtype == DType::f64 ? write<double>(norm, 0, total) : write<float>(norm, 0, total);
}

template <typename T>
__global__ void __launch_bounds__(kTableThreads)
    clip_kernel(const __grid_constant__ Table<1> table, Buffer norm, double max_norm) {
  const auto factor = clipping_factor<Accumulator<T>>(norm, max_norm);
  if (factor == 1) return;
  const Chunk<kVectorWidth<T>, 1> chunk(table);
  chunk.each([&](int at) { chunk.template store<T>(0, at, chunk.template load<T>(0, at).unpack() * factor); });
}

void total_norm(const Gpu& gpu, const std::vector<Bundle<1>>& bundles, double p, const float* divisor, double* partial,
                Buffer norm) {
  const auto run = [&]<typename Combine>(Combine) {
    int64_t chunks = 0;
    for_each_table(bundles, [&]<typename T>(T, const Table<1>& table) {
      launch(chunk_norm_kernel<T, Combine>, gpu, {.blocks = table.chunks(), .threads = kTableThreads}, table, p,
             partial + chunks);
      chunks += table.chunks();
    });
    const int threads = smaller(round_up(chunks + 1, kWarpSize), 1024);
    launch(total_norm_kernel<Combine>, gpu, {.blocks = 1, .threads = threads}, partial, chunks, p, divisor, norm);
  };
  p == kInfinity<double> ? run(MaxOrNan{}) : run(Sum{});
}

void clip(const Gpu& gpu, const std::vector<Bundle<1>>& bundles, Buffer norm, double max_norm) {
  for_each_table(bundles, [&]<typename T>(T, const Table<1>& table) {
    launch(clip_kernel<T>, gpu, {.blocks = table.chunks(), .threads = kTableThreads}, table, norm, max_norm);
  });
}

}  // namespace fastops
