// The portable GEMM: exact float32 and float64, any strides, any GPU.
//
// A block of 256 threads owns a 128x128 tile, and a thread four 4x4 patches of it, so each value read from shared
// memory feeds eight multiply-adds. The next stage waits in registers meanwhile. Bound by the FMA units: 2 * m * n * k
// operations.
#include <utility>

#include "common/memory.cuh"
#include "common/runtime/launch.cuh"
#include "gemm/kernels.h"
#include "gemm/row_epilogue.cuh"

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
    for (int v = 0; v < kVectors; ++v) {
      const T* source = next_ + (transposed() ? 8 * v * k_stride() : 64 * v * outer_stride());
      const bool exists = outer(v) < outers_ && k(v) < depth;
      if constexpr (kAccess == Access::any) {
        const int count = transposed() ? outers_ - outer(v) : depth - k(v);
        held_[v] = load_packed<4>(source, exists ? count : 0, transposed() ? outer_stride() : k_stride());
      } else {
        held_[v] = exists ? load_aligned<4>(source) : Packed<T, 4>{};
      }
    }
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

 private:
  static constexpr int kVectors = kSide * kDepth<T> / (4 * kThreads), kLanesAlongK = kDepth<T> / 4;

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

template <typename A>
FASTOPS_DEVICE void finish_patch_row(const Problem& p, Vec<A, 4> z, int64_t matrix, int64_t row, int64_t col) {
  if (row >= p.m || col >= p.n) return;
  with_chain(p.epilogue, [&]<typename Chain>(const Chain& chain) FASTOPS_INLINE {
    if constexpr (Chain::is_compiled_for(TileName::simt))
      finish_row<A, 4>(p, chain, matrix * p.m + row, col, [&](bool, int64_t, int) { return z; });
  });
}

template <typename T, Access kAccessA, Access kAccessB>
__global__ void __launch_bounds__(kThreads, kAccessA == Access::any ? 1 : 2)
    simt_kernel(const __grid_constant__ Job job) {
  using A = Accumulator<T>;
  __shared__ SimtTile<T> a_tiles[2], b_tiles[2];
  __shared__ double row_sums[kSide];
  const Problem& p = job.p;
  __shared__ Work work;  // The mainloop has no registers to spare for it.
  if (threadIdx.x == 0) work = job.scheduler.work(blockIdx.x);
  __syncthreads();
  SimtLoader<T, kAccessA> a(p.a, work, work.m, p.m);
  SimtLoader<T, kAccessB> b(p.b, work, work.n, p.n);
  // A warp covers 4 by 8 patches. Lanes 1 apart share their B, and lanes 2 apart their A, which is the pattern that
  // lets a 16-byte read of shared memory serve half a warp at once.
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int row = (warp / 2 * 4 + lane / 16 * 2 + lane % 2) * 4, col = (warp % 2 * 8 + lane / 2 % 8) * 4;
  const bool sums_rows = kAccessA != Access::along_k && p.row_sums && work.column == 0 && threadIdx.x < kSide;
  if (sums_rows) row_sums[threadIdx.x] = 0;

  // How much of k this split has yet to multiply.
  int64_t left = smaller(int64_t{work.k_end} * kDepth<T>, p.k) - int64_t{work.k_begin} * kDepth<T>;
  const auto fetch = [&]() FASTOPS_INLINE { a.fetch(smaller(left, kDepth<T>)), b.fetch(smaller(left, kDepth<T>)); };
  Vec<A, 4> accumulators[8][2] = {};
  fetch();
  for (int buffer = 0; left > 0; buffer ^= 1) {
    auto &a_tile = a_tiles[buffer], &b_tile = b_tiles[buffer];
    a.deposit(a_tile), b.deposit(b_tile);
    __syncthreads();
    if (sums_rows) {
      row_sums[threadIdx.x] += Vec<A, kDepth<T>>::from([&](int k) { return a_tile.values[k][threadIdx.x]; }).sum();
    }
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

  if (sums_rows && work.m + threadIdx.x < p.m)
    write<A>(p.row_sums, work.share * p.m + work.m + threadIdx.x, row_sums[threadIdx.x]);
#pragma unroll 1
  for (int i = 0; i < 8; ++i) {
    FASTOPS_UNROLL
    for (int half = 0; half < 2; ++half) {
      finish_patch_row(p, accumulators[0][half], work.matrix, work.m + row + i / 4 * 64 + i % 4,
                       work.n + col + 64 * half);
      FASTOPS_UNROLL
      for (int later = 1; later < 8; ++later) accumulators[later - 1][half] = accumulators[later][half];
    }
  }
}

static bool has_float_vectors(const Operand& operand, int64_t outers, int64_t k) {
  const auto [along, across] = operand.transposed ? std::pair(operand.outer_stride, operand.k_stride)
                                                  : std::pair(operand.k_stride, operand.outer_stride);
  const int64_t steps =
      across | operand.batch_strides[0] | operand.batch_strides[1] | (operand.transposed ? outers : k);
  return along == 1 && steps % 4 == 0 && reinterpret_cast<uintptr_t>(operand.data) % 16 == 0;
}

void launch_simt(const Gpu& gpu, const Job& job) {
  const Problem& p = job.p;
  const LaunchShape shape{.blocks = job.scheduler.items(), .threads = kThreads};
  // Only float32 is worth four more kernels.
  if (p.dtype == DType::f32 && has_float_vectors(p.a, p.m, p.k) && has_float_vectors(p.b, p.n, p.k)) {
    void (*const kernels[2][2])(Job) = {{simt_kernel<float, Access::along_k, Access::along_k>,
                                         simt_kernel<float, Access::along_k, Access::along_outer>},
                                        {simt_kernel<float, Access::along_outer, Access::along_k>,
                                         simt_kernel<float, Access::along_outer, Access::along_outer>}};
    return launch(kernels[p.a.transposed][p.b.transposed], gpu, shape, job);
  }
  with_float_type(p.dtype, [&]<typename T>(T) { launch(simt_kernel<T, Access::any, Access::any>, gpu, shape, job); });
}

}  // namespace fastops::gemm
