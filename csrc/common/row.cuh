// The base of kernels that reduce along rows and then revisit them: norms, softmax, cross-entropy.
//
// The threads that share threadIdx.y own one row. A kernel is written once, against two layouts:
//   ResidentRow  keeps the row in registers, so it is read once. Needs 16-byte alignment throughout.
//   StreamedRow  reads the row again in each pass, mostly from cache. Takes any length and alignment.
#pragma once

#include <initializer_list>

#include "common/memory.cuh"
#include "common/reduce.cuh"
#include "common/runtime/launch.cuh"

namespace fastops {

// One vector of a row: a thread's `index`-th, which starts at column `col` and has `count` elements.
struct Slot {
  int index;
  int64_t col;
  int count;
};

// Rows past the end get no slots, but must still take part in reductions.
template <typename A, int kWidth, int kSlots>
struct ResidentRow {
  using Values = Vec<A, kWidth>;
  int cols;

  template <typename Visit>
  FASTOPS_DEVICE void each(Visit&& visit) const {
    FASTOPS_UNROLL
    for (int index = 0; index < kSlots; ++index) {
      const int col = (index * blockDim.x + threadIdx.x) * kWidth;
      if (col < cols) visit(Slot{index, col, kWidth});
    }
  }

  // Starts all of a row's loads, and returns a function from slot to values. A null row reads as zeros.
  template <typename T>
  FASTOPS_DEVICE auto fetch(const T* row) const {
    Packed<T, kWidth> packed[kSlots] = {};
    if (row) each([&](Slot s) { packed[s.index] = load_aligned<kWidth>(row + s.col); });
    return [=](Slot s) { return packed[s.index].unpack(); };
  }

  // Evaluates `compute` once for each slot, and returns a function that recalls the results.
  template <typename Compute>
  FASTOPS_DEVICE auto keep(Compute compute) const {
    Values kept[kSlots] = {};
    each([&](Slot s) { kept[s.index] = compute(s); });
    return [=](Slot s) { return kept[s.index]; };
  }

  template <typename T>
  static FASTOPS_DEVICE Values load(const T* row, Slot s) {
    return load_aligned<kWidth>(row + s.col).unpack();
  }

  template <typename T>
  static FASTOPS_DEVICE void store(T* row, Slot s, const Values& values) {
    store_aligned(row + s.col, pack<T>(values));
  }

  // Sums down the columns, over all the rows that a block visits, into the block's row of `totals`.
  template <int kMaxThreads>
  struct ColumnTotals {
    A* totals;
    Values sums[kSlots] = {};

    FASTOPS_DEVICE ColumnTotals(const ResidentRow&, A* totals) : totals(totals) {}
    FASTOPS_DEVICE void add(Slot s, const Values& values) { sums[s.index] += values; }
    FASTOPS_DEVICE void finish(const ResidentRow& row) {
      if (!totals) return;
      FASTOPS_UNROLL
      for (int index = 0; index < kSlots; ++index) sums[index] = sum_thread_column<kMaxThreads>(sums[index]);
      if (threadIdx.y == 0) row.each([&](Slot s) { store(totals, s, sums[s.index]); });
    }
  };
};

template <typename A, int kWidth>
struct StreamedRow {
  using Values = Vec<A, kWidth>;
  int64_t cols;

  template <typename Visit>
  FASTOPS_DEVICE void each(Visit&& visit) const {
    for (int64_t col = threadIdx.x * kWidth; col < cols; col += blockDim.x * kWidth) {
      visit(Slot{0, col, static_cast<int>(smaller(cols - col, kWidth))});
    }
  }

  // Calls visit(slot, values) along `row`, with several loads in flight.
  template <typename T, typename Visit>
  FASTOPS_DEVICE void each(const T* row, Visit&& visit) const {
    constexpr int kLoadsInFlight = 4;
    const int step = blockDim.x * kWidth;
    const int64_t whole = is_aligned_for<kWidth>(row) ? cols / kWidth * kWidth : 0;
    int64_t col = threadIdx.x * kWidth;
    for (; col < whole; col += kLoadsInFlight * step) {
      const int left = smaller(whole - col, INT32_MAX);
      Packed<T, kWidth> packed[kLoadsInFlight];
      FASTOPS_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (i * step < left) packed[i] = load_aligned<kWidth>(row + col + i * step);
      }
      FASTOPS_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (i * step < left) visit(Slot{0, col + i * step, kWidth}, packed[i].unpack());
      }
    }
    for (col = whole + threadIdx.x * kWidth; col < cols; col += step) {
      const Slot slot{0, col, static_cast<int>(smaller(cols - col, kWidth))};
      visit(slot, load(row, slot));
    }
  }

  template <typename T>
  FASTOPS_DEVICE auto fetch(const T* row) const {
    return [=](Slot s) { return row ? load(row, s) : Values::filled(0); };
  }

  template <typename Compute>
  FASTOPS_DEVICE auto keep(Compute compute) const {
    return compute;
  }

  template <typename T>
  static FASTOPS_DEVICE Values load(const T* row, Slot s) {
    return fastops::load<kWidth>(row + s.col, s.count);
  }

  template <typename T>
  static FASTOPS_DEVICE void store(T* row, Slot s, const Values& values) {
    fastops::store(row + s.col, values, s.count);
  }

  // A streamed block works on one row at a time, so each column of `totals` has a single owner.
  template <int kMaxThreads>
  struct ColumnTotals {
    A* totals;

    FASTOPS_DEVICE ColumnTotals(const StreamedRow& row, A* totals) : totals(totals) {
      if (totals) row.each([&](Slot s) { store(totals, s, Values::filled(0)); });
    }
    FASTOPS_DEVICE void add(Slot s, const Values& values) {
      if (totals) store(totals, s, load(totals, s) + values);
    }
    FASTOPS_DEVICE void finish(const StreamedRow&) {}
  };
};

// What both layouts share, built on each(), load() and store().
template <typename A, typename Layout>
struct Row : Layout {
  using Values = typename Layout::Values;
  using Scalar = A;

  FASTOPS_DEVICE Row(int64_t cols, bool exists = true) { this->cols = exists ? cols : 0; }

  template <typename Term>
  FASTOPS_DEVICE A sum(Term&& term) const {
    A total = 0;
    this->each([&](Slot s) { total += term(s).first(s.count, 0).sum(); });
    return reduce_thread_row<Sum>(total);
  }

  template <typename Term>
  FASTOPS_DEVICE A max(Term&& term) const {
    A largest = -kInfinity<A>;
    this->each([&](Slot s) { largest = fmax(largest, term(s).first(s.count, -kInfinity<A>).max()); });
    return reduce_thread_row<Max>(largest);
  }

  // For side operands and outputs, whose dtype is known only at run time.
  static FASTOPS_DEVICE Values read(Buffer buffer, Slot s) {
    return with_pointer<A>(buffer, [&](const auto* data) { return Layout::load(data, s); });
  }
  static FASTOPS_DEVICE void write(Buffer buffer, int64_t row_start, Slot s, const Values& values) {
    with_pointer<A>(buffer, [&](auto* data) { Layout::store(data + row_start, s, values); });
  }
};

FASTOPS_DEVICE int64_t row_of_this_thread() { return int64_t{blockIdx.x} * blockDim.y + threadIdx.y; }

// How much of a row a kernel's registers can hold.
struct RowBudget {
  int elements_per_thread;
  int max_threads;
  int usual_threads;  // Short rows share a block of about this size.
};

// Picks the layout and block shape for rows of `cols` elements, and calls visit(Row*, shape) with a null pointer that
// carries the type. The shape has enough blocks for `rows`.
template <typename A, int kWidth, RowBudget kBudget, typename Visit>
void with_row_layout(int64_t rows, int64_t cols, std::initializer_list<Buffer> buffers, Visit&& visit) {
  constexpr int kSlots = kBudget.elements_per_thread * sizeof(float) / sizeof(A) / kWidth;
  bool aligned = cols % kWidth == 0;
  for (Buffer buffer : buffers) aligned &= reinterpret_cast<uintptr_t>(buffer.data) % 16 == 0;

  const int64_t needed = ceil_div(cols, kWidth * kSlots);
  if (aligned && needed <= kBudget.max_threads) {
    const int threads = needed < kWarpSize ? next_power_of_two(needed) : round_up(needed, kWarpSize);
    const int thread_rows = next_power_of_two(kBudget.usual_threads / threads / 2 + 1);
    visit(static_cast<Row<A, ResidentRow<A, kWidth, kSlots>>*>(nullptr),
          LaunchShape{.blocks = ceil_div(rows, thread_rows), .threads = threads, .thread_rows = thread_rows});
  } else {
    const int threads = smaller(round_up(larger(ceil_div(cols, 2 * kWidth), 1), kWarpSize), kBudget.max_threads);
    visit(static_cast<Row<A, StreamedRow<A, kWidth>>*>(nullptr), LaunchShape{.blocks = rows, .threads = threads});
  }
}

}  // namespace fastops
