// grad_table[id] = sum of grad_out[token] over the tokens with that id, in token order and without atomics.
//
// One kernel sorts each run of tokens by id. In the second, a warp owns a piece of one table row: its lanes search one
// run each, and then it adds up what they found. Bound by memory: the table's gradient is written once, and grad_out is
// read once.
#include "common/index.cuh"
#include "common/memory.cuh"
#include "common/runtime/launch.cuh"
#include "embedding/embedding.h"

namespace fastops {

constexpr int kSumThreads = 256;

// A key is id * kSortedRun + the token's place in its run. A block sorts one run with a bitonic network.
__global__ void __launch_bounds__(kSortedRun / 2) sort_runs_kernel(EmbeddingBackwardParams p) {
  __shared__ uint64_t keys[kSortedRun];
  const int64_t start = int64_t{blockIdx.x} * kSortedRun;
  for (int place = threadIdx.x; place < kSortedRun; place += blockDim.x) {
    keys[place] = UINT64_MAX;
    if (start + place >= p.tokens) continue;
    const int64_t id = read_index(p.ids, start + place);
    check_index(id, p.vocabulary);
    keys[place] = id * kSortedRun + place;
    if (id != p.padding_id) p.present[id] = 1;
  }
  // A short run is followed only by padding, which is already in place.
  const int sorted = next_power_of_two(smaller(p.tokens - start, kSortedRun));
  for (int length = 2; length <= sorted; length *= 2) {
    for (int distance = length / 2; distance > 0; distance /= 2) {
      __syncthreads();
      const int low = 2 * threadIdx.x - (threadIdx.x & (distance - 1)), high = low + distance;
      const uint64_t a = keys[low], b = keys[high];
      if ((a > b) == ((low & length) == 0)) keys[low] = b, keys[high] = a;
    }
  }
  __syncthreads();
  for (int place = threadIdx.x; place < kSortedRun; place += blockDim.x) p.keys[start + place] = keys[place];
}

FASTOPS_DEVICE int count_below(const uint64_t* run, uint64_t key) {
  int count = 0;
  FASTOPS_UNROLL
  for (int step = kSortedRun / 2; step > 0; step /= 2) count += run[count + step - 1] < key ? step : 0;
  return count + (run[count] < key);
}

template <typename T>
__global__ void __launch_bounds__(kSumThreads) embedding_backward_kernel(EmbeddingBackwardParams p) {
  constexpr int kWidth = kVectorWidth<T>, kLoadsInFlight = 8;
  using A = Accumulator<T>;
  const uint64_t pieces = ceil_div(p.width, kWarpSize * kWidth);
  const uint64_t warp = uint64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const int64_t id = warp / pieces, col = ((warp - id * pieces) * kWarpSize + threadIdx.x) * kWidth;
  if (id >= p.vocabulary) return;
  const int count = smaller(p.width - col, kWidth);

  // Sums are nested, by batch of loads and by run, so that the rounding error of a frequent id grows slowly.
  using Values = Vec<A, kWidth>;
  Values total = {};
  int64_t frequency = 0;
  const int64_t runs = p.present[id] ? ceil_div(p.tokens, kSortedRun) : 0;
  for (int64_t first_run = 0; first_run < runs; first_run += kWarpSize) {
    // Lanes past the last run repeat its search and drop the result.
    const uint64_t* searched = p.keys + smaller(first_run + threadIdx.x, runs - 1) * kSortedRun;
    const int my_begin = count_below(searched, id * kSortedRun);
    const int my_end = count_below(searched, (id + 1) * kSortedRun);
    unsigned found = __ballot_sync(kAllLanes, my_end > my_begin && first_run + threadIdx.x < runs);
    for (; found; found &= found - 1) {
      const int lane = __ffs(found) - 1;
      const int begin = __shfl_sync(kAllLanes, my_begin, lane), end = __shfl_sync(kAllLanes, my_end, lane);
      const int64_t start = (first_run + lane) * kSortedRun;
      frequency += end - begin;
      Values of_run = {};
      for (int at = begin; at < end; at += kLoadsInFlight) {
        int places[kLoadsInFlight];
        Packed<T, kWidth> loaded[kLoadsInFlight];
        FASTOPS_UNROLL
        for (int i = 0; i < kLoadsInFlight; ++i) places[i] = p.keys[start + smaller(at + i, end - 1)] % kSortedRun;
        FASTOPS_UNROLL
        for (int i = 0; i < kLoadsInFlight; ++i) {
          const T* source = p.grad_out.as<T>() + (start + places[i]) * p.width + col;
          loaded[i] = at + i < end ? load_packed<kWidth>(source, count) : Packed<T, kWidth>{};
        }
        Values of_batch = {};
        FASTOPS_UNROLL
        for (int i = 0; i < kLoadsInFlight; ++i) of_batch += loaded[i].unpack();
        of_run += of_batch;
      }
      total += of_run;
    }
  }
  if (p.scale_by_frequency && frequency > 0) total *= A(1) / frequency;
  store(p.grad_table.as<T>() + id * p.width + col, total, count);
}

void embedding_backward(const Gpu& gpu, const EmbeddingBackwardParams& p) {
  fill_zero(gpu, p.present, p.vocabulary * sizeof(int32_t));
  launch(sort_runs_kernel, gpu, {.blocks = ceil_div(p.tokens, kSortedRun), .threads = kSortedRun / 2}, p);
  with_float_type(p.grad_table.dtype, [&]<typename T>(T) {
    constexpr int kWarps = kSumThreads / kWarpSize;
    const int64_t warps = p.vocabulary * ceil_div(p.width, kWarpSize * kVectorWidth<T>);
    launch(embedding_backward_kernel<T>, gpu,
           {.blocks = ceil_div(warps, kWarps), .threads = kWarpSize, .thread_rows = kWarps}, p);
  });
}

}  // namespace fastops
