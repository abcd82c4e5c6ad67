// Where a team keeps its row between passes. Both layouts read it from memory once, in 16-byte vectors.
//   ResidentRow  in registers. Needs 16-byte alignment throughout.
//   StagedRow    in shared memory. Takes any length and alignment; what does not fit is read again in each pass.
#pragma once

#include "common/memory.cuh"
#include "common/ptx/hints.cuh"
#include "common/team.cuh"

namespace fastops {

// What the host tells a row kernel.
struct RowGrid {
  int64_t rows, cols;
  int team_blocks = 1;
  int staged_slots = 0;  // for each thread and operand
  bool evicts_first = false;
  int rows_ahead = 0;

  // For a kernel that maps one tensor to another. A small input makes way in L2 for the output. A large one is asked
  // for before its blocks start, which keeps memory busy while they reduce.
  void pace_reads_of(DType dtype) {
    constexpr int64_t kSmallBytes = 32 << 20, kBytesAhead = 3 << 20;
    const int64_t row_bytes = cols * size_of(dtype);
    evicts_first = rows * row_bytes <= kSmallBytes;
    rows_ahead = evicts_first ? 0 : kBytesAhead / row_bytes;
  }
};

// One vector of a row: a thread's `index`-th, which starts at column `col` and has `count` elements.
struct Slot {
  int index;
  int64_t col;
  int count;
  bool staged = false;
};

// If kExact, the row fills every slot of whole warps. A thread's slots then lie at constant distances, and need no
// tests.
template <typename A, int kWidth, int kSlots, int kThreads, bool kClustered, bool kExact = false>
struct ResidentRow {
  using Scalar = A;
  using Values = Vec<A, kWidth>;
  static constexpr int kMaxThreads = kThreads;
  static constexpr bool kIsResident = true;
  Team<A> team;
  unsigned cols;
  bool evicts_first;

  FASTOPS_DEVICE explicit ResidentRow(const RowGrid& grid)
      : team(kClustered ? grid.team_blocks : 1), evicts_first(!kClustered && grid.evicts_first) {}
  FASTOPS_DEVICE void begin(int64_t length) { cols = length; }
  FASTOPS_DEVICE void align_to(const void*) {}

  FASTOPS_DEVICE int64_t column(int index) const {
    const unsigned member = team.member(), lane = member % kWarpSize;
    if (kExact) return int64_t{((member - lane) * kSlots + lane) * kWidth} + index * kWarpSize * kWidth;
    return (index * team.size() + member) * kWidth;
  }
  FASTOPS_DEVICE bool has(int index) const { return kExact || unsigned(column(index)) < cols; }

  template <typename Visit>
  FASTOPS_DEVICE void each(Visit&& visit) const {
    if (kExact && cols == 0) return;
    FASTOPS_UNROLL
    for (int index = 0; index < kSlots; ++index) {
      if (has(index)) visit(Slot{index, column(index), kWidth});
    }
  }

  // Starts all of a row's loads, and returns a function from slot to values. Never call that of an absent row.
  template <typename T>
  FASTOPS_DEVICE auto fetch(const T* row, bool present = true) const {
    Packed<T, kWidth> packed[kSlots] = {};
    if (present && evicts_first) {
      each([&](Slot s) {
        packed[s.index] = ptx::load_evicting_first(reinterpret_cast<const Packed<T, kWidth>*>(row + s.col));
      });
    } else if (present) {
      each([&](Slot s) { packed[s.index] = load_aligned<kWidth>(row + s.col); });
    }
    return [=](Slot s) { return packed[s.index].unpack(); };
  }

  // Evaluates `compute` once for each slot, and returns a function that recalls the results. It is cheaper to compute
  // slots past the end than to skip them, so they stand at column 0.
  template <typename Compute>
  FASTOPS_DEVICE auto keep(Compute compute) const {
    Values kept[kSlots];
    FASTOPS_UNROLL
    for (int index = 0; index < kSlots; ++index) {
      kept[index] =
          compute(Slot{index, has(index) ? column(index) : 0, kWidth}).map([](A v) { return ptx::pinned(v); });
    }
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

  // Sums down the columns, over all the rows that a cluster visits, into the cluster's row of `partial`, if any.
  struct ColumnTotals {
    static int64_t rows(const LaunchShape& shape) { return shape.blocks / shape.cluster; }
    Values sums[kSlots] = {};

    FASTOPS_DEVICE ColumnTotals(const ResidentRow&, A*) {}
    FASTOPS_DEVICE void add(Slot s, const Values& values) { sums[s.index] += values; }
    FASTOPS_DEVICE void finish(const ResidentRow& row, A* partial) {
      if (!partial) return;
      FASTOPS_UNROLL
      for (int index = 0; index < kSlots; ++index) sums[index] = sum_thread_column<kMaxThreads>(sums[index]);
      if (threadIdx.y > 0) return;
      row.each([&](Slot s) { store(partial + int64_t{row.team.cluster()} * row.cols, s, sums[s.index]); });
    }
  };
};

template <typename A, int kWidth>
struct StagedRow {
  using Scalar = A;
  using Values = Vec<A, kWidth>;
  static constexpr int kMaxThreads = kMaxTeamThreads;
  static constexpr bool kIsResident = false;
  Team<A> team;
  int64_t cols;
  unsigned head;  // the columns before the first whole vector
  int staged_slots, shared_bytes_used;

  FASTOPS_DEVICE explicit StagedRow(const RowGrid& grid) : team(grid.team_blocks), staged_slots(grid.staged_slots) {}
  FASTOPS_DEVICE void begin(int64_t length) { cols = length, head = 0, shared_bytes_used = sizeof(TeamScratch<A>); }

  // Shifts the slots so that they are aligned in `row`, and thereby in every tensor of the same shape.
  template <typename T>
  FASTOPS_DEVICE void align_to(const T* row) {
    head = smaller(int64_t(-(reinterpret_cast<uintptr_t>(row) / sizeof(T)) % kWidth), cols);
  }

  // The staged slots have a loop of their own, which is spared all masking.
  template <typename Visit>
  FASTOPS_DEVICE void each(Visit&& visit) const {
    if constexpr (ptx::kHasSm80) ptx::await_copies<0>();
    int64_t col = each_staged(visit);
    _Pragma("unroll 1") for (bool owes_head = team.member() == 0 && head > 0; owes_head || col < cols;) {
      visit(owes_head ? Slot{0, 0, int(head)} : Slot{0, col, int(smaller(cols - col, kWidth))});
      if (!owes_head) col += team.size() * kWidth;
      owes_head = false;
    }
  }

  // A thread reads back only what it has staged itself, so no barrier is needed.
  template <typename T>
  FASTOPS_DEVICE auto fetch(const T* row, bool present = true) {
    using Vector = Packed<T, kWidth>;
    const int threads = blockDim.x * blockDim.y;
    Vector* stage = reinterpret_cast<Vector*>(dynamic_shared<char>() + shared_bytes_used);
    stage += threadIdx.y * blockDim.x + threadIdx.x;
    if (present) {
      shared_bytes_used += staged_slots * threads * sizeof(Vector);
      if (ptx::kHasSm80 && sizeof(Vector) == 16 && is_aligned_for<kWidth>(row + head)) {
        if constexpr (ptx::kHasSm80) {
          const uint32_t address = ptx::shared_address(stage);
          each_staged([&](Slot s) { ptx::copy_async(address + s.index * threads * 16, row + s.col, 16); });
          ptx::commit_copies();
        }
      } else {
        each_staged([&](Slot s) { store_whole(stage + s.index * threads, load_packed<kWidth>(row + s.col, kWidth)); });
      }
    }
    return [=](Slot s) { return s.staged ? load_whole(stage + s.index * threads).unpack() : load(row, s); };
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

  // Each team adds to a row of its own. Without align_to(), a column stays with one thread.
  struct ColumnTotals {
    static int64_t rows(const LaunchShape& shape) { return shape.blocks / shape.cluster * shape.thread_rows; }
    A* totals = nullptr;

    FASTOPS_DEVICE ColumnTotals(const StagedRow& row, A* partial) {
      if (!partial) return;
      totals = partial + (int64_t{row.team.cluster()} * blockDim.y + threadIdx.y) * row.cols;
      row.each([&](Slot s) { store(totals, s, Values::filled(0)); });
    }
    FASTOPS_DEVICE void add(Slot s, const Values& values) {
      if (totals) store(totals, s, load(totals, s) + values);
    }
    FASTOPS_DEVICE void finish(const StagedRow&, A*) {}
  };

 private:
  // Returns the first column that is left.
  template <typename Visit>
  FASTOPS_DEVICE int64_t each_staged(Visit&& visit) const {
    const unsigned step = team.size() * kWidth, first = head + team.member() * kWidth;
    const int end = smaller(cols - (kWidth - 1), int64_t{head + staged_slots * step});
    int col = first;
    _Pragma("unroll 1") for (int index = 0; col < end; ++index, col += step) visit(Slot{index, col, kWidth, true});
    return col;
  }
};

}  // namespace fastops
