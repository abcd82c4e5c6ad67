// out[token] = table[ids[token]]
//
// A thread moves one 16-byte vector. Bound by memory.
#include "common/index.cuh"
#include "common/memory.cuh"
#include "common/runtime/launch.cuh"
#include "embedding/embedding.h"

namespace fastops {

constexpr int kThreads = 256;

template <typename T>
__global__ void __launch_bounds__(kThreads) embedding_forward_kernel(EmbeddingParams p) {
  constexpr int kWidth = kVectorWidth<T>;
  const uint64_t vectors = ceil_div(p.width, kWidth), thread = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t token = thread / vectors, col = (thread - token * vectors) * kWidth;
  if (token >= p.tokens) return;
  const int64_t id = read_index(p.ids, token);
  check_index(id, p.vocabulary);
  const int count = smaller(p.width - col, kWidth);
  const T* source = p.table.as<T>() + id * p.row_stride + col * p.col_stride;
  store_packed(p.out.as<T>() + token * p.width + col, load_packed<kWidth>(source, count, p.col_stride), count);
}

void embedding_forward(const Gpu& gpu, const EmbeddingParams& p) {
  with_float_type(p.table.dtype, [&]<typename T>(T) {
    const int64_t threads = p.tokens * ceil_div(p.width, kVectorWidth<T>);
    launch(embedding_forward_kernel<T>, gpu, {.blocks = ceil_div(threads, kThreads), .threads = kThreads}, p);
  });
}

}  // namespace fastops
