// grad_table[id] = sum of grad_out[token] over the tokens with that id, in token order and without atomics.
//
// One kernel sorts each run of tokens by id. A second sums the long stretches side by side, so that a frequent id is
// not left to one warp. In the third, a warp owns some pieces of one table row: its lanes search one run each, and then
// it adds up what they found. Bound by memory: the table's gradient is written once, and grad_out is read once.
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

// One lane's vector of a row: `count` columns from `col` on. Sums are nested, by batch of loads, by stretch and by run,
// so that the rounding error of a frequent id grows slowly.
template <typename T>
struct Columns {
  using A = Accumulator<T>;
  static constexpr int kWidth = kVectorWidth<T>, kPiece = kWarpSize * kWidth;
  using Values = Vec<A, kWidth>;

  const EmbeddingBackwardParams& p;
  int64_t col;
  int count;

  FASTOPS_DEVICE Columns(const EmbeddingBackwardParams& p, int64_t piece_start)
      : p(p), col(piece_start + threadIdx.x * kWidth), count(smaller(p.width - col, kWidth)) {}

  // Of the tokens from `begin` to `end` in the sorted run at `start`.
  template <int kLoadsInFlight>
  FASTOPS_DEVICE Values sum_of_tokens(int64_t start, int begin, int end) const {
    return sum_rows<kLoadsInFlight>(p.grad_out.as<T>() + start * p.width, end - begin,
                                    [&](int i) { return int(p.keys[start + begin + i] % kSortedRun); });
  }

  // The same for all of one id's tokens there, from the sums of its long stretches.
  FASTOPS_DEVICE Values sum_of_id(int64_t start, int begin, int end) const {
    int long_begin = begin, long_end = end;
    if (kChunk - begin % kChunk < kLongStretch) long_begin = round_up(begin, kChunk);
    if (end % kChunk < kLongStretch) long_end = end - end % kChunk;
    if (long_end - long_begin < kLongStretch) long_begin = long_end = end;
    Values sum = {};
#pragma unroll 1
    for (int side = 0; side < 2; ++side)
      sum += sum_of_tokens<4>(start, side ? long_end : begin, side ? end : long_begin);
    if (long_begin == long_end) return sum;
    const int first_chunk = long_begin / kChunk;
    return sum + sum_rows<4 * sizeof(T) / sizeof(A)>(
                     p.stretch_sums.as<A>() + start / kLongStretch * p.width, ceil_div(long_end, kChunk) - first_chunk,
                     [&](int i) { return larger(long_begin, (first_chunk + i) * kChunk) / kLongStretch; });
  }

 private:
  template <int kLoadsInFlight, typename Element, typename RowOf>
  FASTOPS_DEVICE Values sum_rows(const Element* table, int rows, RowOf&& row_of) const {
    Values sum = {};
    for (int at = 0; at < rows; at += kLoadsInFlight) {
      int places[kLoadsInFlight];
      Packed<Element, kWidth> loaded[kLoadsInFlight];
      FASTOPS_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i) places[i] = row_of(smaller(at + i, rows - 1));
      FASTOPS_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i)
        loaded[i] =
            at + i < rows ? load_packed<kWidth>(table + places[i] * p.width + col, count) : Packed<Element, kWidth>{};
      Values of_batch = {};
      FASTOPS_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i) of_batch += loaded[i].unpack();
      sum += of_batch;
    }
    return sum;
  }
};

// A warp takes one piece of one slot. At most one long stretch starts among the slot's places.
template <typename T>
__global__ void __launch_bounds__(kSumThreads) sum_stretches_kernel(EmbeddingBackwardParams p, unsigned pieces) {
  const uint64_t warp = uint64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const int64_t slot = warp / pieces, start = slot * kLongStretch / kSortedRun * kSortedRun;
  ptx::await_previous_kernel();
  if (slot >= p.tokens / kLongStretch) return;
  const uint64_t* run = p.keys + start;
  const int first = slot * kLongStretch - start, place = first + threadIdx.x % kLongStretch;
  const uint64_t id = run[place] / kSortedRun;
  const bool is_head = place % kChunk == 0 || run[place - 1] / kSortedRun != id;
  const bool is_long = place % kChunk + kLongStretch <= kChunk && run[place + kLongStretch - 1] / kSortedRun == id;
  const unsigned found = __ballot_sync(kAllLanes, is_head && is_long && int64_t(id) != p.padding_id);
  if (!found) return;
  const int begin = first + __ffs(found) - 1;
  const int end = smaller(count_below(run, (run[begin] / kSortedRun + 1) * kSortedRun), round_up(begin + 1, kChunk));
  const Columns<T> mine(p, (warp - slot * pieces) * Columns<T>::kPiece);
  store(p.stretch_sums.as<Accumulator<T>>() + slot * p.width + mine.col,
        mine.template sum_of_tokens<8>(start, begin, end), mine.count);
}

template <typename T>
__global__ void __launch_bounds__(kSumThreads)
    embedding_backward_kernel(EmbeddingBackwardParams p, unsigned warps_per_row) {
  constexpr int kPiece = Columns<T>::kPiece;
  const uint64_t warp = uint64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const int64_t id = warps_per_row == 1 ? warp : warp / warps_per_row;
  ptx::await_previous_kernel();
  if (id >= p.vocabulary || (p.accumulates && !p.present[id])) return;
  const int64_t runs = p.present[id] ? ceil_div(p.tokens, kSortedRun) : 0;
  const Matches in_first_runs(p, id, 0, runs);

  for (int64_t piece = (warp - id * warps_per_row) * kPiece; piece < p.width; piece += warps_per_row * kPiece) {
    const Columns<T> columns(p, piece);
    typename Columns<T>::Values total = {};
    int64_t frequency = 0;
    for (int64_t first_run = 0; first_run < runs; first_run += kWarpSize) {
      const Matches mine = first_run == 0 ? in_first_runs : Matches(p, id, first_run, runs);
      for (unsigned found = __ballot_sync(kAllLanes, mine.end > mine.begin); found; found &= found - 1) {
        const int lane = __ffs(found) - 1;
        const int begin = __shfl_sync(kAllLanes, mine.begin, lane), end = __shfl_sync(kAllLanes, mine.end, lane);
        frequency += end - begin;
        total += columns.sum_of_id((first_run + lane) * kSortedRun, begin, end);
      }
    }
    if (p.scale_by_frequency && frequency > 0) total *= Accumulator<T>(1) / frequency;
    T* place = p.grad_table.as<T>() + id * p.width + columns.col;
    if (p.accumulates) total += load<Columns<T>::kWidth>(place, columns.count);
    store(place, total, columns.count);
  }
}

void embedding_backward(const Gpu& gpu, const EmbeddingBackwardParams& p) {
  fill_zero(gpu, p.present, p.vocabulary * sizeof(int32_t));
  launch(sort_runs_kernel, gpu, {.blocks = ceil_div(p.tokens, kSortedRun), .threads = kSortedRun / 2}, p);
  with_float_type(p.grad_table.dtype, [&]<typename T>(T) {
    const auto shape_for = [](int64_t warps) -> LaunchShape {
      constexpr int kWarps = kSumThreads / kWarpSize;
      return {.blocks = ceil_div(warps, kWarps), .threads = kWarpSize, .thread_rows = kWarps, .starts_early = true};
    };
    const unsigned pieces = ceil_div(p.width, Columns<T>::kPiece);
    launch(sum_stretches_kernel<T>, gpu, shape_for(p.tokens / kLongStretch * pieces), p, pieces);
    // In a large table most rows are zeros, which one warp writes best. In a small one each row has many tokens.
    constexpr int kEnoughWarps = 1 << 16;
    const unsigned warps_per_row = smaller(pieces, ceil_div(kEnoughWarps, larger(p.vocabulary, 1)));
    launch(embedding_backward_kernel<T>, gpu, shape_for(p.vocabulary * warps_per_row), p, warps_per_row);
  });
}

}  // namespace fastops
