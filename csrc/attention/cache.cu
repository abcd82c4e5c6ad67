// Appends keys and values to a cache, at places that only the device knows. A block copies one row of one sequence.
#include "attention/attention.h"
#include "common/index.cuh"
#include "common/memory.cuh"
#include "common/runtime/launch.cuh"

namespace fastops::attention {

template <typename T>
__global__ void write_cache_kernel(const __grid_constant__ CacheParams p) {
  constexpr int kWidth = kVectorWidth<T>;
  const int batch = blockIdx.x / p.rows, row = blockIdx.x % p.rows;
  const int64_t place = int64_t{p.lengths[batch]} + row;
  check_index(place, p.capacity);
  const Heads &cache = p.cache[threadIdx.y], &fresh = p.fresh[threadIdx.y];
  const int vectors = ceil_div(cache.size, kWidth);
  for (int i = threadIdx.x; i < p.heads * vectors; i += blockDim.x) {
    const int head = i / vectors, col = i % vectors * kWidth, count = cache.size - col;
    store_packed(cache.at<T>(batch, place, head) + col, load_packed<kWidth>(fresh.at<T>(batch, row, head) + col, count),
                 count);
  }
}

__global__ void advance_lengths_kernel(int32_t* lengths, int rows) { lengths[blockIdx.x] += rows; }

void append_to_cache(const Gpu& gpu, DType dtype, const CacheParams& p) {
  with_float_type(dtype, [&]<typename T>(T) {
    launch(write_cache_kernel<T>, gpu, {.blocks = p.batch * p.rows, .threads = 64, .thread_rows = 2}, p);
  });
  launch(advance_lengths_kernel, gpu, {.blocks = p.batch, .threads = 1}, p.lengths, p.rows);
}

}  // namespace fastops::attention
