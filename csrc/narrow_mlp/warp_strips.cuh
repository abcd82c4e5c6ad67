// A warp's 32 rows on their way through the layers, as two strips that share each load of the weights.
//
// Narrow weights stay in L1. The widest would not, beside the rows that stream through it, so the block fetches each
// into shared memory while it multiplies by the one before.
#pragma once

#include "common/runtime/launch.cuh"
#include "narrow_mlp/strip.cuh"

namespace fastops::narrow_mlp::sm80 {

constexpr int kWarpRows = 32, kStripThreads = kBlockRows / kWarpRows * kWarpSize;

template <typename T, int kWidth>
class WarpStrips {
  static constexpr bool kStagesWeights = kWidth == kMaxWidth;
  static constexpr int kStrips = kWarpRows / 16, kMatrixBytes = kWidth * kWidth * sizeof(T);

 public:
  static LaunchShape launch_shape(int64_t rows) {
    return {.blocks = ceil_div(rows, kBlockRows),
            .threads = kStripThreads,
            .shared_bytes = kStagesWeights ? 2 * kMatrixBytes : 0};
  }

  FASTOPS_DEVICE explicit WarpStrips(const T* first_matrix) { fetch(first_matrix); }

  // Multiplies by the matrix that was named last, and names the next one, or null. The whole block must call it.
  FASTOPS_DEVICE void multiply(const T* next_matrix, const T* bias = nullptr) {
    const T* matrix = matrix_;
    if constexpr (kStagesWeights) {
      ptx::await_copies<0>();
      __syncthreads();
      matrix = staged();
    }
    fetch(next_matrix);
    Strip<T, kWidth>::multiply(strips_, matrix, bias);
  }

  // Calls visit(strip, its first row).
  template <typename Visit>
  FASTOPS_DEVICE void each(Visit&& visit) {
    static_for<kStrips>([&](auto s) FASTOPS_INLINE { visit(strips_[s], first_row + 16 * s); });
  }

  FASTOPS_DEVICE void load(Buffer matrix, int64_t rows, int cols) {
    each([&](auto& strip, int64_t row) FASTOPS_INLINE { strip.load(matrix, row, rows, cols); });
  }

  FASTOPS_DEVICE void store(Buffer matrix, int64_t rows, int cols) {
    each([&](auto& strip, int64_t row) FASTOPS_INLINE { strip.store(matrix, row, rows, cols); });
  }

  FASTOPS_DEVICE void activate(Activation activation) {
    each([&](auto& strip, int64_t) FASTOPS_INLINE { strip.activate(activation); });
  }

  const int64_t first_row = int64_t{blockIdx.x} * kBlockRows + kWarpRows * warp_index();

 private:
  FASTOPS_DEVICE T* staged() const { return dynamic_shared<T>() + turn_ * kWidth * kWidth; }

  FASTOPS_DEVICE void fetch(const T* matrix) {
    matrix_ = matrix, turn_ ^= 1;
    if (!kStagesWeights || !matrix) return;
    FASTOPS_UNROLL
    for (int first = 0; first < kWidth * kWidth; first += 8 * kStripThreads) {
      const int place = first + 8 * threadIdx.x;
      ptx::copy_async(ptx::shared_address(staged() + place), matrix + place, 16);
    }
    ptx::commit_copies();
  }

  Strip<T, kWidth> strips_[kStrips];
  const T* matrix_;
  int turn_ = 0;
};

}  // namespace fastops::narrow_mlp::sm80
