// A row-major tile in shared memory, filled by cp.async and read as mma.sync fragments.
#pragma once

#include "common/memory.cuh"
#include "common/ptx/sm80.cuh"

namespace fastops {

// Accumulators of mma.sync and wgmma alike: a warp holds 16 rows, and a thread's i-th value lies at this place.
FASTOPS_DEVICE int accumulator_row(int i) { return threadIdx.x % kWarpSize / 4 + 8 * (i / 2 % 2); }
FASTOPS_DEVICE int accumulator_col(int i) { return 8 * (i / 4) + 2 * (threadIdx.x % 4) + i % 2; }

// The 16-byte chunks of a row are permuted by the row's number, so that walking down a column meets no bank twice. The
// tile must start on a multiple of 1024 bytes.
template <typename T, int kRows, int kCols>
struct SharedTile {
  static constexpr int kChunk = 16 / sizeof(T), kChunksPerRow = kCols / kChunk;
  T elements[kRows * kCols];

  static FASTOPS_DEVICE int offset(int row, int col) {
    // Float fragments read two chunks of four rows at a time, so there the twist starts in steps of two.
    const unsigned r = row, twist = kChunksPerRow < 8 ? r / 2 % 4 : is_half<T> ? r % 8 : r % 4 * 2 + r / 4 % 2;
    return row * kCols + (col ^ twist * kChunk);
  }

  FASTOPS_DEVICE T* at(int row, int col) { return elements + offset(row, col); }
  FASTOPS_DEVICE const T* at(int row, int col) const { return elements + offset(row, col); }

  // The place of a thread's i-th accumulator in the strip of 16 rows from `row` on.
  FASTOPS_DEVICE T* at_accumulator(int i, int row = 0) {
    const int of_lane = offset(accumulator_row(0), accumulator_col(0)), col = 8 * (i / 4);
    return elements + (of_lane ^ col % (8 * kChunk)) + col / (8 * kChunk) * (8 * kChunk) +
           (row + 8 * (i / 2 % 2)) * kCols;
  }

  // Starts copying a 16-byte-aligned matrix into kCount rows from `first_row` on. What lies beyond `rows` and `cols`
  // becomes zero.
  template <int kThreads, int kCount = kRows>
  FASTOPS_DEVICE void fill_async(const T* source, int64_t stride, int rows, int cols, int first_row = 0) {
    constexpr int kRowsPerPass = kThreads / kChunksPerRow;
    const int row = threadIdx.x % kThreads / kChunksPerRow, col = threadIdx.x % kChunksPerRow * kChunk;
    const uint32_t base = ptx::shared_address(elements + first_row * kCols);
    const auto place = [&](int down) {
      return base + (offset(row + down % 8, col) + down / 8 * 8 * kCols) * sizeof(T);
    };
    source += row * stride + col;
    if (rows >= kCount && cols >= kCols) {
      FASTOPS_UNROLL
      for (int down = 0; down < kCount; down += kRowsPerPass, source += kRowsPerPass * stride) {
        ptx::copy_async(place(down), source, 16);
      }
    } else {
      const int bytes = larger(smaller(cols - col, kChunk), 0) * sizeof(T);
#pragma unroll 1
      for (int down = 0; down < kCount; down += kRowsPerPass, source += kRowsPerPass * stride) {
        ptx::copy_async(place(down), source, row + down < rows ? bytes : 0);
      }
    }
  }

  // Copies the part within `rows` and `cols` to a 16-byte-aligned matrix. `cols` is a multiple of kChunk.
  template <int kThreads>
  FASTOPS_DEVICE void drain(T* destination, int64_t stride, int rows, int cols) const {
    constexpr int kRowsPerPass = kThreads / kChunksPerRow, kPasses = kRows / kRowsPerPass;
    const int row = threadIdx.x % kThreads / kChunksPerRow, col = threadIdx.x % kChunksPerRow * kChunk;
    Packed<T, kChunk> chunks[kPasses];
    FASTOPS_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) chunks[pass] = load_aligned<kChunk>(at(row + pass * kRowsPerPass, col));
    destination += row * stride + col;
    FASTOPS_UNROLL
    for (int pass = 0; pass < kPasses; ++pass, destination += kRowsPerPass * stride) {
      if (row + pass * kRowsPerPass < rows && col < cols) store_aligned(destination, chunks[pass]);
    }
  }

  // The A operand of one mma: 16 of m from `m`, by 32 bytes of k from `k`. Transposed, the tile's rows are k.
  template <bool kTransposed = false>
  FASTOPS_DEVICE void load_a(uint32_t (&fragment)[4], int m, int k) const {
    load_fragment<kTransposed, false>(fragment, m, k);
  }

  // The B operands of two mmas: registers 0 and 1 for the 8 of n from `n`, and 2 and 3 for the next 8.
  template <bool kTransposed = false>
  FASTOPS_DEVICE void load_b(uint32_t (&fragment)[4], int n, int k) const {
    load_fragment<kTransposed, true>(fragment, n, k);
  }

  // This lane's row of the A operand at (m, k), as ldmatrix and stmatrix take it.
  FASTOPS_DEVICE uint32_t address_of_a(int m, int k) const {
    const int lane = threadIdx.x % kWarpSize;
    return address(offset(lane % 16, lane / 16 * kChunk), m, k);
  }

 private:
  // `of_lane` moved down and right. The twist is applied last, to the whole address, or the compiler would keep each
  // variant in a register.
  FASTOPS_DEVICE uint32_t address(int of_lane, int rows, unsigned cols) const {
    constexpr unsigned kSize = sizeof(T);
    const uint32_t start = ptx::shared_address(elements) + of_lane * kSize;
    return (start ^ cols * kSize % 128) + cols * kSize / 128 * 128 + rows * kCols * kSize;
  }

  // A fragment is four blocks of 8 by 16 bytes, which A lists m first and B lists k first.
  template <bool kTransposed, bool kDepthFirst>
  FASTOPS_DEVICE void load_fragment(uint32_t (&fragment)[4], int outer, int k) const {
    const int lane = threadIdx.x % kWarpSize;
    const auto outer_of = [](int block) { return 8 * (kDepthFirst ? block / 2 : block % 2); };
    const auto k_of = [](int block) { return kChunk * (kDepthFirst ? block % 2 : block / 2); };
    if constexpr (kTransposed && !is_half<T>) {  // ldmatrix transposes only 16-bit elements.
      FASTOPS_UNROLL
      for (int block = 0; block < 4; ++block) {
        // Four rows further down, the twist differs by one chunk.
        fragment[block] = ptx::load_shared(
            address(offset(lane % 4, lane / 4), k + k_of(block), (outer + outer_of(block)) ^ k_of(block)));
      }
    } else {
      const int block = lane / 8;
      ptx::load_matrices<kTransposed>(fragment,
                                      kTransposed ? address(offset(k_of(block) + lane % 8, outer_of(block)), k, outer)
                                                  : address(offset(outer_of(block) + lane % 8, k_of(block)), outer, k));
    }
    if constexpr (!is_half<T>) {
      FASTOPS_UNROLL
      for (int block = 0; block < 4; ++block) fragment[block] = ptx::round_to_tf32(fragment[block]);
    }
  }
};

}  // namespace fastops
