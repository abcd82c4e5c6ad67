// The base of kernels that reduce along rows and then revisit them: norms, softmax, cross-entropy.
//
// A kernel is written once, against Row. The host picks its layout (row_layout.cuh) and its team (team.cuh).
#pragma once

#include <initializer_list>

#include "common/row_layout.cuh"

namespace fastops {

// A team past the last row gets no slots, but must still take part in reductions.
template <typename Layout>
struct Row : Layout {
  using A = typename Layout::Scalar;
  using Values = typename Layout::Values;
  int64_t index;

  FASTOPS_DEVICE explicit Row(const RowGrid& grid) : Layout(grid) {
    move_to(grid, int64_t{this->team.cluster()} * blockDim.y + threadIdx.y);
  }

  FASTOPS_DEVICE void move_to(const RowGrid& grid, int64_t row) {
    index = row;
    this->begin(row < grid.rows ? grid.cols : 0);
  }

  // True in one thread of a row that exists.
  FASTOPS_DEVICE bool leads(const RowGrid& grid) const { return this->team.member() == 0 && index < grid.rows; }

  template <typename Op>
  FASTOPS_DEVICE A reduce(A value) {
    return this->team.template reduce<Op>(Vec<A, 1>{value})[0];
  }

  template <typename Term>
  FASTOPS_DEVICE A sum(Term&& term) {
    A total = 0;
    this->each([&](Slot s) { total += term(s).first(s.count, 0).sum(); });
    return reduce<Sum>(total);
  }

  // Two sums for the price of one pass and one barrier.
  template <typename First, typename Second>
  FASTOPS_DEVICE Vec<A, 2> sums(First&& first, Second&& second) {
    Vec<A, 2> totals{};
    this->each(
        [&](Slot s) { totals += Vec<A, 2>{first(s).first(s.count, 0).sum(), second(s).first(s.count, 0).sum()}; });
    return this->team.template reduce<Sum>(totals);
  }

  template <typename Term>
  FASTOPS_DEVICE A max(Term&& term) {
    A largest = -kInfinity<A>;
    this->each([&](Slot s) { largest = fmax(largest, term(s).first(s.count, -kInfinity<A>).max()); });
    return reduce<Max>(largest);
  }

  // One warp of a team prefetches for all.
  FASTOPS_DEVICE bool prefetches() const { return this->team.member() < kWarpSize; }

  template <typename T>
  FASTOPS_DEVICE void prefetch(const T* row) const {
    constexpr int kMostBytes = 64 << 10;  // More, from every multiprocessor, would not stay in L2.
    ptx::prefetch_range(row, smaller(this->cols * sizeof(T), kMostBytes), this->team.member(),
                        smaller(this->team.size(), kWarpSize));
  }

  // Each block of a team takes its share of the row that lies `rows_ahead` further on.
  template <typename T>
  FASTOPS_DEVICE void prefetch_ahead(const T* row, const RowGrid& grid) const {
    if (grid.rows_ahead == 0 || index + grid.rows_ahead >= grid.rows || threadIdx.x >= kWarpSize) return;
    const int share = int(grid.cols) >> (__ffs(grid.team_blocks) - 1), block = blockIdx.x & (grid.team_blocks - 1);
    ptx::prefetch_range(row + grid.rows_ahead * grid.cols + block * share, share * sizeof(T), threadIdx.x,
                        smaller(blockDim.x, kWarpSize));
  }

  // For side operands and outputs, whose dtype is known only at run time.
  static FASTOPS_DEVICE Values read(Buffer buffer, Slot s, int64_t row_start = 0) {
    return with_pointer<A>(buffer, [&](const auto* data) { return Layout::load(data + row_start, s); });
  }
  static FASTOPS_DEVICE void write(Buffer buffer, int64_t row_start, Slot s, const Values& values) {
    with_pointer<A>(buffer, [&](auto* data) { Layout::store(data + row_start, s, values); });
  }
};

template <typename A, int N>
FASTOPS_DEVICE Vec<A, N> fast_exp(const Vec<A, N>& values) {
  return values.map([](A v) { return fast_exp(v); });
}

// How much of a row a kernel's registers can hold.
struct RowBudget {
  int elements_per_thread;  // 0 for a kernel that always stages its rows
  int max_threads;
  int usual_threads;  // Short rows share a block of about this size.
  // A persistent kernel fills every multiprocessor at once, which only clusters of two are sure to do. They also double
  // the row that its registers hold.
  bool persistent = false;
};

struct RowOperands {
  int64_t rows, cols;
  std::initializer_list<Buffer> fetched, others = {};
};

constexpr int kStagedBytesPerThread = 256;
constexpr int kUsualStagedBytes = 32 << 10;  // Several blocks share a multiprocessor: some load while others compute.
constexpr int kMaxStagedBytesOnHopper = 192 << 10, kMaxStagedBytes = 40 << 10;

// A team has at least four threads, so that its accesses are 64 bytes long.
inline LaunchShape team_shape(int64_t rows, int64_t threads_needed, int blocks, int usual_threads) {
  const int needed = smaller(larger(ceil_div(threads_needed, blocks), 4), kMaxTeamThreads);
  const int threads = needed < kWarpSize ? next_power_of_two(needed) : round_up(needed, kWarpSize);
  const int teams = blocks > 1 ? 1 : next_power_of_two(usual_threads / threads / 2 + 1);
  return {.blocks = ceil_div(rows, teams) * blocks, .threads = threads, .thread_rows = teams, .cluster = blocks};
}

// Picks the layout and the team, and calls visit(Row*, shape, grid) with a null pointer that carries the type. The
// shape has enough blocks for all the rows. kExactLayouts adds kernels for the rows that whole warps fill exactly, with
// all of the budget or with three quarters.
template <typename A, int kWidth, RowBudget kBudget, bool kExactLayouts = false, typename Visit>
void with_row_layout(const Gpu& gpu, const RowOperands& p, Visit&& visit) {
  const bool hopper = best_path(gpu) == Path::sm90;
  const int max_blocks = hopper ? smaller(kBudget.persistent ? 2 : kMaxTeamBlocks, gpu.multiprocessors / 2) : 1;
  const int64_t vectors = p.cols / kWidth;

  if constexpr (kBudget.elements_per_thread > 0) {
    constexpr int kSlots = kBudget.elements_per_thread * sizeof(float) / sizeof(A) / kWidth;
    bool aligned = p.cols % kWidth == 0;
    for (const auto& buffers : {p.fetched, p.others}) {
      for (Buffer buffer : buffers) aligned &= reinterpret_cast<uintptr_t>(buffer.data) % 16 == 0;
    }
    const auto try_layout = [&]<int kVector, int kCount, bool kExact>(Constant<kVector>, Constant<kCount>,
                                                                      std::bool_constant<kExact>) {
      const int64_t threads = ceil_div(p.cols, kVector * kCount);
      const int64_t blocks = larger(ceil_div(threads, kBudget.max_threads), 1);
      if (!aligned || blocks > (kBudget.persistent && !kExact ? max_blocks : 1)) return false;
      if (kExact && (p.cols == 0 || p.cols % (kVector * kCount * kWarpSize) != 0)) return false;
      LaunchShape shape = team_shape(p.rows, threads, blocks, kBudget.usual_threads);
      shape.shared_bytes = sizeof(TeamScratch<A>);
      using Layout = ResidentRow<A, kVector, kCount, kBudget.max_threads, kBudget.persistent && !kExact, kExact>;
      visit(static_cast<Row<Layout>*>(nullptr), shape, RowGrid{p.rows, p.cols, shape.cluster});
      return true;
    };
    if constexpr (kExactLayouts) {
      constexpr int kQuarter = kSlots * kWidth / 4, kVector = smaller(kWidth, kQuarter);
      if (try_layout(Constant<kWidth>{}, Constant<kSlots>{}, std::true_type{})) return;
      if (try_layout(Constant<kVector>{}, Constant<3 * kQuarter / kVector>{}, std::true_type{})) return;
    }
    if (try_layout(Constant<kWidth>{}, Constant<kSlots>{}, std::false_type{})) return;
  }

  int slot_bytes = 0, blocks = 1;
  for (Buffer buffer : p.fetched) slot_bytes += buffer ? kWidth * size_of(buffer.dtype) : 0;
  while (2 * blocks <= max_blocks && vectors * slot_bytes > blocks * kUsualStagedBytes) blocks *= 2;
  LaunchShape shape =
      team_shape(p.rows, ceil_div(vectors * slot_bytes, kStagedBytesPerThread), blocks, kBudget.usual_threads);
  const int layer_bytes = larger(slot_bytes, 1) * shape.threads * shape.thread_rows;
  const int slots = smaller(ceil_div(vectors, blocks * shape.threads),
                            (hopper ? kMaxStagedBytesOnHopper : kMaxStagedBytes) / layer_bytes);
  shape.shared_bytes = sizeof(TeamScratch<A>) + slots * layer_bytes;
  visit(static_cast<Row<StagedRow<A, kWidth>>*>(nullptr), shape, RowGrid{p.rows, p.cols, blocks, slots});
}

}  // namespace fastops
