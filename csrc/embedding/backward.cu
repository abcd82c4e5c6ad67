// grad_table[id] = sum of grad_out[token] over the tokens with that id, in token order and without atomics.
//
// One kernel sorts each run of tokens by id. In the second, a warp owns some pieces of one table row: its lanes search
// one run each, and then it adds up what they found. Bound by memory: the table's gradient is written once, and
// grad_out is read once.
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

// Where an id lies in the runs from `first_run` on, one in each lane.
struct Matches {
  int begin = 0, end = 0;

  FASTOPS_DEVICE Matches(const EmbeddingBackwardParams& p, int64_t id, int64_t first_run, int64_t runs) {
    if (first_run + threadIdx.x >= runs) return;
    const uint64_t* run = p.keys + (first_run + threadIdx.x) * kSortedRun;
    begin = count_below(run, id * kSortedRun), end = count_below(run, (id + 1) * kSortedRun);
  }
};

template <typename T>
__global__ void __launch_bounds__(kSumThreads)
    embedding_backward_kernel(EmbeddingBackwardParams p, unsigned warps_per_row) {
  constexpr int kWidth = kVectorWidth<T>, kLoadsInFlight = 8, kPiece = kWarpSize * kWidth;
  using A = Accumulator<T>;
  using Values = Vec<A, kWidth>;
  const uint64_t warp = uint64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const int64_t id = warps_per_row == 1 ? warp : warp / warps_per_row;
  ptx::await_previous_kernel();
  if (id >= p.vocabulary || (p.accumulates && !p.present[id])) return;
  const int64_t runs = p.present[id] ? ceil_div(p.tokens, kSortedRun) : 0;
  const Matches in_first_runs(p, id, 0, runs);

  for (int64_t piece = (warp - id * warps_per_row) * kPiece; piece < p.width; piece += warps_per_row * kPiece) {
    const int64_t col = piece + threadIdx.x * kWidth;
    const int count = smaller(p.width - col, kWidth);
    // Sums are nested, by batch of loads and by run, so that the rounding error of a frequent id grows slowly.
    Values total = {};
    int64_t frequency = 0;
    for (int64_t first_run = 0; first_run < runs; first_run += kWarpSize) {
      const Matches mine = first_run == 0 ? in_first_runs : Matches(p, id, first_run, runs);
      for (unsigned found = __ballot_sync(kAllLanes, mine.end > mine.begin); found; found &= found - 1) {
        const int lane = __ffs(found) - 1;
        const int begin = __shfl_sync(kAllLanes, mine.begin, lane), end = __shfl_sync(kAllLanes, mine.end, lane);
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
    T* place = p.grad_table.as<T>() + id * p.width + col;
    if (p.accumulates) total += load<kWidth>(place, count);
    store(place, total, count);
  }
}

void embedding_backward(const Gpu& gpu, const EmbeddingBackwardParams& p) {
  fill_zero(gpu, p.present, p.vocabulary * sizeof(int32_t));
  launch(sort_runs_kernel, gpu, {.blocks = ceil_div(p.tokens, kSortedRun), .threads = kSortedRun / 2}, p);
  with_float_type(p.grad_table.dtype, [&]<typename T>(T) {
    constexpr int kWarps = kSumThreads / kWarpSize;
    // In a large table most rows are zeros, which one warp writes best. In a small one each row has many tokens.
    constexpr int kEnoughWarps = 1 << 16;
    const int64_t pieces = ceil_div(p.width, kWarpSize * kVectorWidth<T>);
    const unsigned warps_per_row = smaller(pieces, ceil_div(kEnoughWarps, larger(p.vocabulary, 1)));
    launch(embedding_backward_kernel<T>, gpu,
           {.blocks = ceil_div(p.vocabulary * warps_per_row, kWarps),
            .threads = kWarpSize,
            .thread_rows = kWarps,
            .starts_early = true},
           p, warps_per_row);
  });
}

}  // namespace fastops
