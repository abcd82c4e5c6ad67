// The portable GEMM: exact float32 and float64, any strides, any GPU.
//
// A block of 256 threads owns a 128x128 tile, and a thread four 4x4 patches of it, so each value read from
// shared memory feeds eight multiply-adds. The next stage waits in registers meanwhile.
// Bound by the FMA units: 2 * m * n * k operations.
#include "common/memory.cuh"
#include "common/runtime/launch.cuh"
#include "gemm/kernels.h"
#include "gemm/layout.cuh"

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

// Moves an operand's stages into shared memory, four elements at a time along the contiguous side. With
// kWhole, every vector exists and is aligned, and `Transposed` is a constant.
template <typename T, bool kWhole, typename Transposed>
class SimtLoader {
 public:
  FASTOPS_DEVICE SimtLoader(const Operand& operand, Transposed transposed, const Work& work, int64_t first,
                            int64_t extent, int step)
      : operand_(operand), transposed_(transposed), outers_(smaller(extent - first, kSide)) {
    next_ = tile_start<T>(operand, work, first) + outer(0) * outer_stride() +
            (int64_t{step} * kDepth<T> + k(0)) * k_stride();
  }

  // `depth` is how much of the stage lies within k.
  FASTOPS_DEVICE void fetch(int depth) {
    FASTOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const T* source = next_ + (transposed_ ? 8 * v * k_stride() : 64 * v * outer_stride());
      const int outers = outers_ - outer(v), ks = depth - k(v);
      const int count = smaller(outers, ks) <= 0 ? 0 : transposed_ ? outers : ks;
      held_[v] = kWhole ? load_aligned<4>(source) : load_packed<4>(source, count, transposed_ ? outer_stride() : k_stride());
    }
    next_ += kDepth<T> * k_stride();
  }

  FASTOPS_DEVICE void deposit(SimtTile<T>& tile) const {
    FASTOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const auto values = held_[v].unpack();
      Accumulator<T>* place = &tile.values[k(v)][outer(v)];
      if (transposed_) {
        store_aligned(place, pack<Accumulator<T>>(values));
      } else {
        FASTOPS_UNROLL
        for (int i = 0; i < 4; ++i) place[i * tile.kPitch] = values[i];
      }
    }
  }

 private:
  static constexpr int kVectors = kSide * kDepth<T> / (4 * kThreads), kLanesAlongK = kDepth<T> / 4;

  FASTOPS_DEVICE int outer(int v) const { return transposed_ ? threadIdx.x % 32 * 4 : threadIdx.x / kLanesAlongK + 64 * v; }
  FASTOPS_DEVICE int k(int v) const { return transposed_ ? threadIdx.x / 32 + 8 * v : threadIdx.x % kLanesAlongK * 4; }
  FASTOPS_DEVICE int64_t outer_stride() const { return kWhole && transposed_ ? 1 : operand_.outer_stride; }
  FASTOPS_DEVICE int64_t k_stride() const { return kWhole && !transposed_ ? 1 : operand_.k_stride; }

  const Operand& operand_;
  Transposed transposed_;
  int outers_;
  const T* next_;
  Packed<T, 4> held_[kVectors];
};

template <typename T>
FASTOPS_DEVICE bool is_whole(const Operand& operand, const Work& work, int64_t first, int64_t extent) {
  const int64_t along = operand.transposed ? operand.outer_stride : operand.k_stride;
  const int64_t across = operand.transposed ? operand.k_stride : operand.outer_stride;
  return first + kSide <= extent && along == 1 && across % 4 == 0 && is_aligned_for<4>(tile_start<T>(operand, work, first));
}

template <typename A>
FASTOPS_DEVICE void finish_patch_row(const Problem& p, Vec<A, 4> z, int64_t matrix, int64_t row, int64_t col) {
  const Epilogue& e = p.epilogue;
  if (row >= p.m || col >= p.n) return;
  const int count = smaller(p.n - col, 4);
  const int64_t offset = (matrix * p.m + row) * e.stride + col;
  if (e.bias) z += with_pointer<A>(e.bias, [&](const auto* bias) { return load<4>(bias + col, count); });
  with_pointer<A>({e.outputs[0], e.dtype}, [&]<typename Out>(Out* out) {
    if (e.fusion == Fusion::residual) z += load<4>(static_cast<const Out*>(e.inputs[0]) + offset, count);
    store(out + offset, z, count);
  });
}

template <typename T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 1 : 2) simt_kernel(const __grid_constant__ Job job) {
  using A = Accumulator<T>;
  __shared__ SimtTile<T> a_tiles[2], b_tiles[2];
  __shared__ double row_sums[kSide];
  const Problem& p = job.p;
  const Work work = job.schedule.work(blockIdx.x);
  // A warp covers 4 by 8 patches. Lanes 1 apart share their B, and lanes 2 apart their A, which is the pattern
  // that lets a 16-byte read of shared memory serve half a warp at once.
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int row = (warp / 2 * 4 + lane / 16 * 2 + lane % 2) * 4, col = (warp % 2 * 8 + lane / 2 % 8) * 4;

  Vec<A, 4> accumulators[8][2] = {};
  if (threadIdx.x < kSide) row_sums[threadIdx.x] = 0;
  int step = work.k_begin;
  const auto run_until = [&](int end, auto whole, auto transpose_a, auto transpose_b) FASTOPS_INLINE {
    SimtLoader<T, whole.value, decltype(transpose_a)> a(p.a, transpose_a, work, work.m, p.m, step);
    SimtLoader<T, whole.value, decltype(transpose_b)> b(p.b, transpose_b, work, work.n, p.n, step);
    const auto fetch = [&](int fetched) FASTOPS_INLINE {
      const int depth = smaller(p.k - int64_t{fetched} * kDepth<T>, kDepth<T>);
      if (fetched < end) a.fetch(depth), b.fetch(depth);
    };
    for (fetch(step); step < end; ++step) {
      auto &a_tile = a_tiles[step % 2], &b_tile = b_tiles[step % 2];
      a.deposit(a_tile), b.deposit(b_tile);
      __syncthreads();
      fetch(step + 1);
      FASTOPS_UNROLL
      for (int k = 0; k < kDepth<T>; ++k) {
        const auto four = [&](const SimtTile<T>& tile, int from) { return load_aligned<4>(&tile.values[k][from]).unpack(); };
        const Vec<A, 4> left[2] = {four(a_tile, row), four(a_tile, row + 64)}, right[2] = {four(b_tile, col), four(b_tile, col + 64)};
        FASTOPS_UNROLL
        for (int i = 0; i < 16; ++i) accumulators[i / 2][i % 2] += right[i % 2] * left[i / 8][i / 2 % 4];
      }
      if (transpose_a && p.row_sums && work.column == 0 && threadIdx.x < kSide) {
        row_sums[threadIdx.x] += Vec<A, kDepth<T>>::from([&](int k) { return a_tile.values[k][threadIdx.x]; }).sum();
      }
    }
  };
  // Only float32 is worth four more mainloops.
  if constexpr (std::is_same_v<T, float>) {
    if (is_whole<T>(p.a, work, work.m, p.m) && is_whole<T>(p.b, work, work.n, p.n)) {
      with_layout(p, [&](auto transpose_a, auto transpose_b) FASTOPS_INLINE {
        run_until(smaller(p.k / kDepth<T>, work.k_end), Constant<true>{}, transpose_a, transpose_b);
      });
    }
  }
  run_until(work.k_end, Constant<false>{}, p.a.transposed, p.b.transposed);

  if (p.row_sums && threadIdx.x < kSide && work.m + threadIdx.x < p.m) {
    p.row_sums.as<A>()[work.share * p.m + work.m + threadIdx.x] = row_sums[threadIdx.x];
  }
#pragma unroll 1
  for (int i = 0; i < 8; ++i) {
    FASTOPS_UNROLL
    for (int half = 0; half < 2; ++half) {
      finish_patch_row(p, accumulators[0][half], work.matrix, work.m + row + i / 4 * 64 + i % 4, work.n + col + 64 * half);
      FASTOPS_UNROLL
      for (int later = 1; later < 8; ++later) accumulators[later - 1][half] = accumulators[later][half];
    }
  }
}

void launch_simt(const Gpu& gpu, const Job& job) {
  with_float_type(job.p.dtype, [&]<typename T>(T) {
    launch(simt_kernel<T>, gpu, {.blocks = job.schedule.items(), .threads = kThreads}, job);
  });
}

}  // namespace fastops::gemm
