// The transpose in CSR form, so that the dense operand's gradient is one more product: it needs no atomics, and repeats
// bit for bit.
//
// A stable radix sort orders the entries by column, seven bits at a time. A warp owns a run of entries: it counts their
// digits, and once the counts have been summed, deals them to their places. Bound by the scattered 16-byte writes.
#include "common/offsets.cuh"
#include "common/runtime/launch.cuh"
#include "common/scan.cuh"
#include "sparse/access.cuh"

namespace fastops::sparse {

constexpr int kThreads = 256;

struct Pass {
  const Entry* from;
  Entry* to;
  int64_t entries, runs;
  int64_t* counts;
  int shift;

  FASTOPS_DEVICE int digit_of(int32_t col) const { return col >> shift & (kDigits - 1); }
  // The slot after a digit's last run holds its total.
  FASTOPS_DEVICE int64_t& count(int digit, int64_t run) const { return counts[digit * (runs + 1) + run]; }
};

template <typename T>
__global__ void __launch_bounds__(kThreads) list_entries_kernel(Csr matrix, Entry* list) {
  const int64_t position = thread_in_grid();
  if (position >= matrix.entries) return;
  const int64_t col = read_index(matrix.columns, position);
  check_index(col, matrix.cols);
  list[position] = {int32_t(span_holding(matrix.offsets, matrix.rows, position)), int32_t(col),
                    widen(matrix.values.as<T>()[position])};
}

__global__ void __launch_bounds__(kDigits) count_digits_kernel(Pass pass) {
  __shared__ int counts[kDigits];
  counts[threadIdx.x] = 0;
  __syncthreads();
  const int64_t start = int64_t{blockIdx.x} * kRunLength, end = smaller(start + kRunLength, pass.entries);
  for (int64_t position = start + threadIdx.x; position < end; position += kDigits) {
    atomicAdd(&counts[pass.digit_of(pass.from[position].col)], 1);
  }
  __syncthreads();
  pass.count(threadIdx.x, blockIdx.x) = counts[threadIdx.x];
}

// A warp replaces each count of one digit with the sum of those before it.
__global__ void __launch_bounds__(kWarpSize) sum_counts_kernel(Pass pass) {
  int64_t total = 0;
  for (int64_t first = 0; first <= pass.runs; first += kWarpSize) {
    const int64_t run = first + threadIdx.x;
    const Scanned<int> counts = scan_lanes(run < pass.runs ? int(pass.count(blockIdx.x, run)) : 0);
    if (run <= pass.runs) pass.count(blockIdx.x, run) = total + counts.before;
    total += counts.total;
  }
}

__global__ void __launch_bounds__(kWarpSize) deal_kernel(Pass pass) {
  __shared__ int64_t next_place[kDigits];
  int64_t of_lower_digits = 0;
  for (int digit = threadIdx.x; digit < kDigits; digit += kWarpSize) {
    const Scanned<int64_t> totals = scan_lanes(pass.count(digit, pass.runs));
    next_place[digit] = of_lower_digits + totals.before + pass.count(digit, blockIdx.x);
    of_lower_digits += totals.total;
  }
  const int64_t start = int64_t{blockIdx.x} * kRunLength, end = smaller(start + kRunLength, pass.entries);
  for (int64_t first = start; first < end; first += kWarpSize) {
    const bool exists = first + threadIdx.x < end;
    const Entry entry = pass.from[exists ? first + threadIdx.x : first];
    const int digit = pass.digit_of(entry.col);
    unsigned alike = __ballot_sync(kAllLanes, exists);
    FASTOPS_UNROLL
    for (int bit = 1; bit < kDigits; bit *= 2) {
      const unsigned with_bit = __ballot_sync(kAllLanes, digit & bit);
      alike &= digit & bit ? with_bit : ~with_bit;
    }
    const int rank = __popc(alike & ((1u << threadIdx.x) - 1));
    __syncwarp();
    if (exists) store_whole(pass.to + next_place[digit] + rank, entry);
    __syncwarp();
    if (exists && rank == 0) next_place[digit] += __popc(alike);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads) write_csr_kernel(const Entry* sorted, Csr out) {
  const int64_t index = thread_in_grid();
  if (index < out.entries) {
    const Entry entry = sorted[index];
    out.columns.as<int32_t>()[index] = entry.row;
    out.values.as<T>()[index] = narrow<T>(entry.value);
  }
  if (index <= out.rows) {
    out.offsets.as<int64_t>()[index] =
        last_where(out.entries + 1, [&](int64_t count) { return sorted[count - 1].col < index; });
  }
}

void list_entries(const Gpu& gpu, const Csr& matrix, Entry* list) {
  with_float_type(matrix.values.dtype, [&]<typename T>(T) {
    launch(list_entries_kernel<T>, gpu, {.blocks = ceil_div(matrix.entries, kThreads), .threads = kThreads}, matrix,
           list);
  });
}

void transpose(const Gpu& gpu, TransposeParams p) {
  const Csr& out = p.transposed;
  const int64_t runs = ceil_div(out.entries, kRunLength);
  for (int shift = 0; int64_t{1} << shift < out.rows; shift += kDigitBits) {
    const Pass pass{p.list, p.spare, out.entries, runs, p.counts, shift};
    launch(count_digits_kernel, gpu, {.blocks = runs, .threads = kDigits}, pass);
    launch(sum_counts_kernel, gpu, {.blocks = kDigits, .threads = kWarpSize}, pass);
    launch(deal_kernel, gpu, {.blocks = runs, .threads = kWarpSize}, pass);
    std::swap(p.list, p.spare);
  }
  with_float_type(out.values.dtype, [&]<typename T>(T) {
    const int64_t threads = larger(out.entries, out.rows + 1);
    launch(write_csr_kernel<T>, gpu, {.blocks = ceil_div(threads, kThreads), .threads = kThreads}, p.list, out);
  });
}

}  // namespace fastops::sparse
