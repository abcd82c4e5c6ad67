// 16 rows of activations, in one warp's registers.
//
// Of each 32 columns, a lane holds 8 neighbours, in two rows. That is not how mma.sync numbers its columns, but the
// weights are packed to make up for it. So a strip moves to and from memory in 16-byte vectors, serves as the A operand
// as it is, and a product comes out in the same form: from layer to layer, no value changes lanes.
#pragma once

#include "common/activation.cuh"
#include "common/ptx/hints.cuh"
#include "common/shared_tile.cuh"
#include "narrow_mlp/paths.h"

namespace fastops::narrow_mlp::sm80 {

// The parts of a packed layer.
template <typename T>
struct PackedLayer {
  const T *weight, *transposed, *bias;

  FASTOPS_DEVICE PackedLayer(const Params& p, int depth) : PackedLayer(p, depth, p.plan.width) {}

  // A constant width spares registers.
  FASTOPS_DEVICE PackedLayer(const Params& p, int depth, int width)
      : weight(p.packed.as<T>() + depth * p.plan.packed_per_layer()),
        transposed(weight + width * width),
        bias(transposed + width * width) {}
};

template <typename T, int kWidth>
struct Strip {
  using Piece = Packed<T, 8>;
  using Values = Vec<float, 8>;
  static constexpr int kChunks = kWidth / kChunk, kPieces = 2 * kChunks;
  Piece pieces[kPieces];

  static FASTOPS_DEVICE int row_of(int piece) { return threadIdx.x % kWarpSize / 4 + piece % 2 * 8; }
  static FASTOPS_DEVICE int col_of(int piece) { return threadIdx.x % 4 * 8 + piece / 2 * kChunk; }

  template <typename Visit>
  static FASTOPS_DEVICE void each(Visit&& visit) {
    FASTOPS_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) visit(piece);
  }

  // From row `first` on of a [rows, cols] matrix, with zeros beyond it. L1 is left to the weights.
  FASTOPS_DEVICE void load(Buffer matrix, int64_t first, int64_t rows, int cols) {
    each_place(
        matrix, first, rows, cols,
        [&](int i, T* place) { pieces[i] = ptx::load_evicting_first(reinterpret_cast<const Piece*>(place)); },
        [&](int i, T* place, int count) { pieces[i] = load_packed<8>(place, count); });
  }

  FASTOPS_DEVICE void store(Buffer matrix, int64_t first, int64_t rows, int cols) const {
    each_place(
        matrix, first, rows, cols, [&](int i, T* place) { store_aligned(place, pieces[i]); },
        [&](int i, T* place, int count) { store_packed(place, pieces[i], count); });
  }

  // strip = strip * matrix^T + bias, for a packed matrix.
  template <int kCount>
  static FASTOPS_DEVICE void multiply(Strip (&strips)[kCount], const T* matrix, const T* bias = nullptr) {
    const T* of_lane = matrix + threadIdx.x % kWarpSize * 8;
    // The widest loop stays rolled, or ptxas would load ahead until it spills. So the results queue up.
    constexpr int kUnrolled = kWidth * kCount > kMaxWidth ? 1 : kChunks;
    Strip results[kCount] = {};
#pragma unroll kUnrolled
    for (int to = 0; to < kChunks; ++to) {
      const Values start = bias ? load_aligned<8>(bias + col_of(2 * to)).unpack() : Values{};
      float sums[kCount][4][4];
      FASTOPS_UNROLL
      for (int i = 0; i < 16 * kCount; ++i) sums[i / 16][i / 4 % 4][i % 4] = start[i / 4 % 4 * 2 + i % 2];
      FASTOPS_UNROLL
      for (int step = 0; step < 4 * kChunks; ++step) {
        const int from = step / 4, word = step % 4;
        const Piece b = load_aligned<8>(of_lane + ((from * kChunks + to) * 4 + word) * kWarpSize * 8);
        FASTOPS_UNROLL
        for (int s = 0; s < kCount; ++s) {
          const auto &upper = strips[s].pieces[2 * from].words, &lower = strips[s].pieces[2 * from + 1].words;
          ptx::mma<T>(sums[s][word], {upper[0], lower[0], upper[1], lower[1]}, b.words[0], b.words[1]);
          ptx::mma<T>(sums[s][word], {upper[2], lower[2], upper[3], lower[3]}, b.words[2], b.words[3]);
        }
      }
      each_index<kCount*(kPieces - 2)>([&](int i) {
        Piece* queue = results[i % kCount].pieces;
        queue[i / kCount] = queue[i / kCount + 2];
      });
      FASTOPS_UNROLL
      for (int i = 0; i < 8 * kCount; ++i) {
        const int s = i / 8, half = i / 4 % 2, word = i % 4;
        results[s].pieces[kPieces - 2 + half].words[word] =
            ptx::narrow_pair<T>(sums[s][word][2 * half], sums[s][word][2 * half + 1]);
      }
    }
    FASTOPS_UNROLL
    for (int s = 0; s < kCount; ++s) strips[s] = results[s];
  }

  FASTOPS_DEVICE Strip times(const T* matrix, const T* bias = nullptr) const {
    Strip alone[] = {*this};
    multiply(alone, matrix, bias);
    return alone[0];
  }

  // The activation of a rounded product. ReLU works on pairs as they are: rounding leaves a NaN no sign.
  template <typename Function>
  static FASTOPS_DEVICE Piece activated(Piece z) {
    if constexpr (std::is_same_v<Function, Relu>) {
      FASTOPS_UNROLL
      for (uint32_t& pair : z.words) pair &= ~ptx::spread_signs(pair);
      return z;
    } else {
      return pack<T>(z.unpack().map([](float v) { return Function::template at<T>(v).value; }));
    }
  }

  template <typename Function>
  static FASTOPS_DEVICE Piece mul_derivative(Piece grad, const Piece& z) {
    if constexpr (std::is_same_v<Function, Relu>) {
      // Whatever is left above zero carries into the sign bit.
      FASTOPS_UNROLL
      for (int i = 0; i < 4; ++i) grad.words[i] &= ptx::spread_signs(activated<Relu>(z).words[i] + 0x7fff7fff);
      return grad;
    } else {
      return pack<T>(grad.unpack() * z.unpack().map([](float v) { return Function::template at<T>(v).derivative; }));
    }
  }

  FASTOPS_DEVICE void activate(Activation activation) {
    with_activation(activation, [&]<typename Function>(Function) FASTOPS_INLINE {
      each([&](int i) FASTOPS_INLINE { pieces[i] = activated<Function>(pieces[i]); });
    });
  }

 private:
  template <typename Whole, typename Ragged>
  static FASTOPS_DEVICE void each_place(Buffer matrix, int64_t first, int64_t rows, int cols, Whole&& whole,
                                        Ragged&& ragged) {
    // The shuffle keeps the compiler from working out every offset ahead of the caller's loop, and spilling them.
    cols = __shfl_sync(kAllLanes, cols, 0);
    T* corner = matrix.as<T>() + first * cols;
    if (rows - first >= 16 && cols == kWidth && is_aligned_for<8>(corner)) {
      return each([&](int i) { whole(i, corner + row_of(i) * kWidth + col_of(i)); });
    }
    each([&](int i) {
      const int count = row_of(i) < rows - first ? cols - col_of(i) : 0;
      ragged(i, corner + row_of(i) * cols + col_of(i), count);
    });
  }
};

// Calls visit(T{}, Constant<width>{}).
template <typename Visit>
void with_strip_type(const Params& p, Visit&& visit) {
  with_half_type(p.x.dtype, [&](auto half) {
    if (p.plan.width == 32) return visit(half, Constant<32>{});
    if (p.plan.width == 64) return visit(half, Constant<64>{});
    visit(half, Constant<kMaxWidth>{});
  });
}

}  // namespace fastops::narrow_mlp::sm80
