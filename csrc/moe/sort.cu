// A stable counting sort of the slots by expert, with no atomics. Bound by latency.
//
// A warp counts each run of slots. The counts are summed along the runs, and then across the experts.
#include "common/index.cuh"
#include "common/memory.cuh"
#include "common/runtime/launch.cuh"
#include "common/scan.cuh"
#include "moe/moe.h"

namespace fastops::moe {

constexpr int kThreads = 256, kWarps = kThreads / kWarpSize;

// The remote experts share the last bucket. A run has a count for each bucket, so it is no shorter than they are many.
struct Counts {
  int buckets;
  int64_t run_length, runs;
  int* data;

  constexpr explicit Counts(const SortParams& p)
      : buckets(p.experts + 1),
        run_length(round_up(buckets, 256)),
        runs(ceil_div(p.slots, run_length)),
        data(p.counts) {}

  constexpr int& of(int bucket, int64_t run) const { return data[run * buckets + bucket]; }
};

FASTOPS_DEVICE int bucket_of(const SortParams& p, int64_t slot) {
  const int64_t id = read_index(p.ids, slot);
  if (id > p.experts) {
    const bool is_f64 = p.weights.dtype == DType::f64;
    if ((is_f64 ? read<double>(p.weights, slot) : read<float>(p.weights, slot)) == 0) return p.experts;
  }
  check_index(id, p.experts + 1);
  return id;
}

// Leaves in row_of_slot how many earlier slots of the run are in the same bucket.
__global__ void __launch_bounds__(kThreads) count_runs_kernel(SortParams p) {
  const Counts counts(p);
  const int64_t run = int64_t{blockIdx.x} * kWarps + threadIdx.y, first = run * counts.run_length;
  const unsigned below = (1u << threadIdx.x) - 1;
  ptx::await_previous_kernel();
  if (run >= counts.runs) return;
  for (int bucket = threadIdx.x; bucket < counts.buckets; bucket += kWarpSize) counts.of(bucket, run) = 0;
  for (int64_t start = first; start < smaller(first + counts.run_length, p.slots); start += kWarpSize) {
    const int64_t slot = start + threadIdx.x;
    const bool exists = slot < p.slots;
    const int bucket = exists ? bucket_of(p, slot) : 0;
    unsigned alike = __ballot_sync(kAllLanes, exists);
    for (unsigned bit = 1; bit <= unsigned(p.experts); bit *= 2) {
      const unsigned with_bit = __ballot_sync(kAllLanes, bucket & bit);
      alike &= bucket & bit ? with_bit : ~with_bit;
    }
    __syncwarp();
    const int earlier = counts.of(bucket, run);
    __syncwarp();
    if (!exists) continue;
    p.row_of_slot[slot] = earlier + __popc(alike & below);
    if (!(alike & below)) counts.of(bucket, run) = earlier + __popc(alike);
  }
}

// Replaces each of `count` values by the sum of those before it, or with `inclusive` up to it. Returns their total.
FASTOPS_DEVICE int scan_in_place(int* values, int64_t count, int stride, bool inclusive) {
  constexpr int kInFlight = 8;
  int total = 0;
  for (int64_t first = threadIdx.x * kInFlight; first - threadIdx.x * kInFlight < count;
       first += kWarpSize * kInFlight) {
    const auto mine =
        Vec<int, kInFlight>::from([&](int i) { return first + i < count ? values[(first + i) * stride] : 0; });
    const Scanned<int> scanned = scan_lanes(mine.sum());
    int sum = total + scanned.before;
    each_index<kInFlight>([&](int i) {
      if (first + i < count) values[(first + i) * stride] = inclusive ? sum + mine[i] : sum;
      sum += mine[i];
    });
    total += scanned.total;
  }
  return total;
}

// A warp takes a bucket, and leaves its size in `ends`.
__global__ void __launch_bounds__(kThreads) scan_runs_kernel(SortParams p) {
  const Counts counts(p);
  const int bucket = blockIdx.x * kWarps + threadIdx.y;
  ptx::await_previous_kernel();
  if (bucket >= counts.buckets) return;
  const int size = scan_in_place(counts.data + bucket, counts.runs, counts.buckets, false);
  if (threadIdx.x == 0 && bucket < p.experts) p.ends[bucket] = size;
}

__global__ void __launch_bounds__(kWarpSize) scan_experts_kernel(SortParams p) {
  ptx::await_previous_kernel();
  scan_in_place(p.ends, p.experts, 1, true);
}

__global__ void __launch_bounds__(kThreads) place_slots_kernel(SortParams p) {
  const Counts counts(p);
  ptx::await_previous_kernel();
  if (thread_in_grid() >= p.slots) return;
  const int slot = thread_in_grid(), bucket = bucket_of(p, slot);
  const int row =
      (bucket > 0 ? p.ends[bucket - 1] : 0) + counts.of(bucket, slot / int(counts.run_length)) + p.row_of_slot[slot];
  p.row_of_slot[slot] = bucket < p.experts ? row : -1;
  p.slot_of_row[row] = slot, p.token_of_row[row] = slot / p.k;
}

int64_t sort_workspace_size(const SortParams& p) { return Counts(p).runs * Counts(p).buckets; }

void sort_by_expert(const Gpu& gpu, const SortParams& p) {
  const Counts counts(p);
  const auto warps = [](int64_t count) -> LaunchShape {
    return {.blocks = ceil_div(count, kWarps), .threads = kWarpSize, .thread_rows = kWarps, .starts_early = true};
  };
  launch(count_runs_kernel, gpu, warps(counts.runs), p);
  launch(scan_runs_kernel, gpu, warps(counts.buckets), p);
  launch(scan_experts_kernel, gpu, {.blocks = 1, .threads = kWarpSize, .starts_early = true}, p);
  launch(place_slots_kernel, gpu,
         {.blocks = ceil_div(int64_t{p.slots}, kThreads), .threads = kThreads, .starts_early = true}, p);
}

template <typename A>
__global__ void __launch_bounds__(kThreads)
    sort_weights_kernel(Buffer weights, const int* slot_of_row, int rows, A* out) {
  ptx::await_previous_kernel();
  if (const int64_t row = thread_in_grid(); row < rows) out[row] = read<A>(weights, slot_of_row[row]);
}

void sort_weights(const Gpu& gpu, Buffer weights, const int* slot_of_row, int rows, Buffer out) {
  const LaunchShape shape{.blocks = ceil_div(rows, kThreads), .threads = kThreads, .starts_early = true};
  if (out.dtype == DType::f64)
    return launch(sort_weights_kernel<double>, gpu, shape, weights, slot_of_row, rows, out.as<double>());
  launch(sort_weights_kernel<float>, gpu, shape, weights, slot_of_row, rows, out.as<float>());
}

}  // namespace fastops::moe
