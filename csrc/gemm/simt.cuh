// The portable GEMM's mainloop: exact float32 and float64, any strides, any GPU.
//
// A block of 256 threads owns a 128x128 tile, and a thread four 4x4 patches of it, so each value read from shared
// memory feeds eight multiply-adds. The next stage waits in registers meanwhile. Bound by the FMA units: 2 * m * n * k
// operations.
#pragma once

#include "common/memory.cuh"
#include "gemm/scheduler.h"

namespace fastops::gemm {

constexpr int kSide = 128, kThreads = 256;

template <typename T>
constexpr int kDepth = depth_of(TileName::simt, sizeof(T) == 8 ? DType::f64 : DType::f32);

// One stage of one operand, as [k][m or n].
template <typename T>
struct alignas(16) SimtTile {
  static constexpr int kPitch = kSide + 4;  // The padding spreads a transposing store over the banks.
  Accumulator<T> values[kDepth<T>][kPitch];
};

// The first two promise whole, aligned vectors of four along that side.
enum class Access { along_k, along_outer, any };

// Moves an operand's stages into shared memory, four elements at a time.
template <typename T, Access kAccess>
class SimtLoader {
 public:
  FASTOPS_DEVICE SimtLoader(const Operand& operand, const Work& work, int64_t first, int64_t extent)
      : operand_(operand), outers_(smaller(extent - first, kSide)) {
    next_ = tile_start<T>(operand, work, first) + outer(0) * outer_stride() +
            (int64_t{work.k_begin} * kDepth<T> + k(0)) * k_stride();
  }

  // `depth` is how much of the stage lies within k.
  FASTOPS_DEVICE void fetch(int depth) {
    FASTOPS_UNROLL
    for (int v = 0; v < kVectors; ++v)
      hold(v, next_ + (transposed() ? 8 * v * k_stride() : 64 * v * outer_stride()), depth);
    next_ += kDepth<T> * k_stride();
  }

  FASTOPS_DEVICE void deposit(SimtTile<T>& tile) const {
    FASTOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const auto values = held_[v].unpack();
      Accumulator<T>* place = &tile.values[k(v)][outer(v)];
      if (transposed()) {
        store_aligned(place, pack<Accumulator<T>>(values));
      } else {
        FASTOPS_UNROLL
        for (int i = 0; i < 4; ++i) place[i * tile.kPitch] = values[i];
      }
    }
  }

 protected:
  static constexpr int kVectors = kSide * kDepth<T> / (4 * kThreads), kLanesAlongK = kDepth<T> / 4;

  FASTOPS_DEVICE bool exists(int v, int depth) const { return outer(v) < outers_ && k(v) < depth; }

  FASTOPS_DEVICE void hold(int v, const T* source, int depth) {
    if constexpr (kAccess == Access::any) {
      const int count = transposed() ? outers_ - outer(v) : depth - k(v);
      held_[v] = load_packed<4>(source, exists(v, depth) ? count : 0, transposed() ? outer_stride() : k_stride());
    } else {
      held_[v] = exists(v, depth) ? load_aligned<4>(source) : Packed<T, 4>{};
    }
  }

  FASTOPS_DEVICE bool transposed() const {
    return kAccess == Access::any ? operand_.transposed : kAccess == Access::along_outer;
  }
  FASTOPS_DEVICE int outer(int v) const {
    return transposed() ? threadIdx.x % 32 * 4 : threadIdx.x / kLanesAlongK + 64 * v;
  }
  FASTOPS_DEVICE int k(int v) const { return transposed() ? threadIdx.x / 32 + 8 * v : threadIdx.x % kLanesAlongK * 4; }
  FASTOPS_DEVICE int64_t outer_stride() const { return kAccess == Access::along_outer ? 1 : operand_.outer_stride; }
  FASTOPS_DEVICE int64_t k_stride() const { return kAccess == Access::along_k ? 1 : operand_.k_stride; }

  const Operand& operand_;
  int outers_;
  const T* next_;
  Packed<T, 4> held_[kVectors];
};

// A thread's four patches, 64 apart in both directions.
template <typename T>
struct SimtPatches {
  using A = Accumulator<T>;
  // A warp covers 4 by 8 patches. Lanes 1 apart share their B, and lanes 2 apart their A, which is the pattern that
  // lets a 16-byte read of shared memory serve half a warp at once.
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int row = (warp / 2 * 4 + lane / 16 * 2 + lane % 2) * 4, col = (warp % 2 * 8 + lane / 2 % 8) * 4;

  // Over `left` of k. Each stage of A is shown to see(tile).
  template <typename LoaderA, typename LoaderB, typename See>
  FASTOPS_DEVICE void multiply(Vec<A, 4> (&accumulators)[8][2], LoaderA& a, LoaderB& b, int64_t left,
                               SimtTile<T> (&a_tiles)[2], SimtTile<T> (&b_tiles)[2], See&& see) const {
    const auto fetch = [&]() FASTOPS_INLINE { a.fetch(smaller(left, kDepth<T>)), b.fetch(smaller(left, kDepth<T>)); };
    fetch();
    for (int buffer = 0; left > 0; buffer ^= 1) {
      auto &a_tile = a_tiles[buffer], &b_tile = b_tiles[buffer];
      a.deposit(a_tile), b.deposit(b_tile);
      __syncthreads();
      see(a_tile);
      left -= kDepth<T>;
      fetch();
      FASTOPS_UNROLL
      for (int k = 0; k < kDepth<T>; ++k) {
        const auto four = [&](const SimtTile<T>& tile, int from) {
          // The hint in load_aligned() would make sm_80 spill.
          return reinterpret_cast<const Packed<A, 4>*>(&tile.values[k][from])->unpack();
        };
        const Vec<A, 4> a_values[2] = {four(a_tile, row), four(a_tile, row + 64)},
                        b_values[2] = {four(b_tile, col), four(b_tile, col + 64)};
        FASTOPS_UNROLL
        for (int i = 0; i < 16; ++i) accumulators[i / 2][i % 2] += b_values[i % 2] * a_values[i / 8][i / 2 % 4];
      }
    }
  }

  // Calls finish(four values, row, col) for each row of each patch, with its place in the tile whose corner is given.
  template <typename Finish>
  FASTOPS_DEVICE void each_row(Vec<A, 4> (&accumulators)[8][2], const Work& work, Finish&& finish) const {
#pragma unroll 1
    for (int i = 0; i < 8; ++i) {
      FASTOPS_UNROLL
      for (int half = 0; half < 2; ++half) {
        finish(accumulators[0][half], work.m + row + i / 4 * 64 + i % 4, work.n + col + 64 * half);
        FASTOPS_UNROLL
        for (int later = 1; later < 8; ++later) accumulators[later - 1][half] = accumulators[later][half];
      }
    }
  }
};

}  // namespace fastops::gemm
