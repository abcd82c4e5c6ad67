// out[row] = sum over the row's entries of value * dense[column]
//
// A thread owns 16 bytes of one row of the result, and keeps eight loads in flight. So that a hub of a power-law graph
// holds nobody up, a first launch sums the pieces of long rows, and the row's own threads add those in order, without
// atomics. Bound by memory: one row of `dense` for each entry, less what L2 keeps.
#include "common/offsets.cuh"
#include "common/runtime/launch.cuh"
#include "sparse/access.cuh"

namespace fastops::sparse {

// Blocks are small, because each stays until its longest row is done.
constexpr int kThreads = 64, kBlocksPerMultiprocessor = 12, kLoadsInFlight = 8;

template <typename T, typename Index, bool kAligned>
struct RowSums {
  static constexpr int kWidth = kVectorWidth<T>;
  using A = Accumulator<T>;
  using Values = Vec<A, kWidth>;

  const ProductParams& p;
  int64_t item;  // a row, or a piece
  int64_t col;
  int count;

  FASTOPS_DEVICE explicit RowSums(const ProductParams& params) : p(params) {
    const uint64_t vectors = ceil_div(p.width, kWidth), thread = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
    item = thread / vectors;
    col = (thread - item * vectors) * kWidth;
    count = smaller(p.width - col, kWidth);
  }

  FASTOPS_DEVICE Values of_entries(int64_t begin, int length) const {
    const Index* columns = p.matrix.columns.as<Index>() + begin;
    const T* values = p.matrix.values.as<T>() + begin;
    Values total = {};
#pragma unroll 1
    for (; length > 0; length -= kLoadsInFlight, columns += kLoadsInFlight, values += kLoadsInFlight) {
      std::make_unsigned_t<Index> sources[kLoadsInFlight], highest = 0;
      T factors[kLoadsInFlight];
      FASTOPS_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i) {
        sources[i] = i < length ? columns[i] : 0;
        factors[i] = i < length ? values[i] : T{};
        highest = larger(highest, sources[i]);  // Unsigned, so a negative index counts as high.
      }
      check_index(highest, p.matrix.cols);
      Packed<T, kWidth> loaded[kLoadsInFlight] = {};
      FASTOPS_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (i < length)
          loaded[i] = load_vector<kAligned>(p.dense.as<T>() + col + uint32_t(sources[i]) * p.width, count);
      }
      Values of_batch = {};  // Nested, so that rounding errors grow slowly.
      FASTOPS_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i) of_batch += loaded[i].unpack() * widen(factors[i]);
      total += of_batch;
    }
    return total;
  }

  FASTOPS_DEVICE A* piece(int64_t index) const { return p.pieces.as<A>() + index * p.width + col; }

  // A hub may have thousands of pieces, so they are added as doubles.
  FASTOPS_DEVICE Values plus_pieces(const Values& head, int64_t first, int64_t end) const {
    using Total = Vec<double, kWidth>;
    Total total = Total::from([&](int i) { return head[i]; });
#pragma unroll 4
    for (int64_t index = first; index < end; ++index) {
      const Values next = kAligned ? load_aligned<kWidth>(piece(index)).unpack() : load<kWidth>(piece(index), count);
      total += Total::from([&](int i) { return next[i]; });
    }
    return Values::from([&](int i) { return A(total[i]); });
  }
};

// A piece serves the row in which it starts, up to that row's end.
template <typename T, typename Index, bool kAligned>
__global__ void __launch_bounds__(kThreads, kAligned ? kBlocksPerMultiprocessor : 1)
    sum_pieces_kernel(const __grid_constant__ ProductParams p) {
  const RowSums<T, Index, kAligned> sums(p);
  const Csr& matrix = p.matrix;
  const int64_t start = sums.item * kPieceLength;
  if (start >= matrix.entries) return;
  const int64_t row = span_holding(matrix.offsets, matrix.rows, start);
  const auto [begin, end] = checked_span(matrix.offsets, row, matrix.rows, matrix.entries);
  if (end - begin <= kPieceLength || end <= start) return;
  store(sums.piece(sums.item), sums.of_entries(start, smaller(end - start, kPieceLength)), sums.count);
}

template <typename T, typename Index, bool kAligned>
__global__ void __launch_bounds__(kThreads, kAligned ? kBlocksPerMultiprocessor : 1)
    sum_rows_kernel(const __grid_constant__ ProductParams p) {
  const RowSums<T, Index, kAligned> sums(p);
  if (sums.item >= p.matrix.rows) return;
  const auto [begin, end] = checked_span(p.matrix.offsets, sums.item, p.matrix.rows, p.matrix.entries);
  const bool is_long = end - begin > kPieceLength;
  auto total = sums.of_entries(begin, (is_long ? round_up(begin, kPieceLength) : end) - begin);
  if (is_long) total = sums.plus_pieces(total, ceil_div(begin, kPieceLength), ceil_div(end, kPieceLength));
  T* out = p.out.as<T>() + sums.item * p.width + sums.col;
  kAligned ? store_aligned(out, pack<T>(total)) : store(out, total, sums.count);
}

template <typename T, typename Index, bool kAligned>
static void launch_both(const Gpu& gpu, const ProductParams& p) {
  const auto over = [&](int64_t items) {
    return LaunchShape{.blocks = ceil_div(items * ceil_div(p.width, kVectorWidth<T>), kThreads), .threads = kThreads};
  };
  launch(sum_pieces_kernel<T, Index, kAligned>, gpu, over(ceil_div(p.matrix.entries, kPieceLength)), p);
  launch(sum_rows_kernel<T, Index, kAligned>, gpu, over(p.matrix.rows), p);
}

void multiply(const Gpu& gpu, const ProductParams& p) {
  with_float_type(p.dense.dtype, [&]<typename T>(T) {
    const auto run = [&]<typename Index>(Index) {
      (has_aligned_rows(p.dense, p.width) ? launch_both<T, Index, true> : launch_both<T, Index, false>)(gpu, p);
    };
    p.matrix.columns.dtype == DType::i64 ? run(int64_t{}) : run(int32_t{});
  });
}

}  // namespace fastops::sparse
