// The portable GEMM: exact float32 and float64, any strides, any GPU.
//
// A block of 256 threads owns a 128x128 tile, and a thread four 4x4 patches of it, so each value read from
// shared memory feeds eight multiply-adds. The next stage waits in registers meanwhile.
// Bound by the FMA units: 2 * m * n * k operations.
#include "common/memory.cuh"
#include "common/runtime/launch.cuh"
#include "gemm/kernels.h"

namespace fastops::gemm {

constexpr int kSide = 128, kThreads = 256;

// Moves one operand's stages into shared memory as [k][m or n], four elements at a time along the contiguous
// side.
template <typename T>
class SimtLoader {
 public:
  using A = Accumulator<T>;
  static constexpr int kDepth = depth_of(TileName::simt, sizeof(T) == 8 ? DType::f64 : DType::f32);
  static constexpr int kVectors = kSide * kDepth / (4 * kThreads);
  struct alignas(16) Tile {
    A values[kDepth][kSide + 4];  // The padding spreads a transposing store over the banks.
  };

  FASTOPS_DEVICE SimtLoader(const Operand& operand, const Work& work, int64_t first, int64_t extent)
      : operand_(operand), outers_(smaller(extent - first, kSide)) {
    next_ = tile_start<T>(operand, work, first) + outer() * operand.outer_stride +
            (int64_t{work.k_begin} * kDepth + k()) * operand.k_stride;
    const int64_t across = operand.transposed ? operand.k_stride : operand.outer_stride;
    whole_ = outers_ == kSide && along() == 1 && across % 4 == 0 && is_aligned_for<4>(next_);
  }

  // `depth` is how much of the stage lies within k.
  FASTOPS_DEVICE void fetch(int depth) {
    FASTOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const T* source = next_ + 8 * v * operand_.k_stride;
      if (whole_ && depth == kDepth) {
        held_[v] = load_aligned<4>(source);
      } else {
        const int outers = outers_ - outer(), ks = depth - k() - 8 * v;
        held_[v] = load_packed<4>(source, smaller(outers, ks) <= 0 ? 0 : operand_.transposed ? outers : ks, along());
      }
    }
    next_ += kDepth * operand_.k_stride;
  }

  FASTOPS_DEVICE void deposit(Tile& tile) const {
    FASTOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const auto values = held_[v].unpack();
      A* place = &tile.values[k() + 8 * v][outer()];
      if (operand_.transposed) {
        store_aligned(place, pack<A>(values));
      } else {
        FASTOPS_UNROLL
        for (int i = 0; i < 4; ++i) place[i * (kSide + 4)] = values[i];
      }
    }
  }

 private:
  FASTOPS_DEVICE int outer() const { return operand_.transposed ? threadIdx.x % 32 * 4 : threadIdx.x / 2; }
  FASTOPS_DEVICE int k() const { return operand_.transposed ? threadIdx.x / 32 : threadIdx.x % 2 * 4; }
  FASTOPS_DEVICE int64_t along() const { return operand_.transposed ? operand_.outer_stride : operand_.k_stride; }

  const Operand& operand_;
  const T* next_;
  int outers_;
  bool whole_;
  Packed<T, 4> held_[kVectors];
};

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
  using Loader = SimtLoader<T>;
  __shared__ typename Loader::Tile a_tiles[2], b_tiles[2];
  const Problem& p = job.p;
  const Work work = job.schedule.work(blockIdx.x);
  Loader a(p.a, work, work.m, p.m), b(p.b, work, work.n, p.n);
  // A warp covers 4 by 8 patches, so that its reads of shared memory are broadcasts without conflicts.
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int row = (warp / 2 * 4 + lane / 8) * 4, col = (warp % 2 * 8 + lane % 8) * 4;

  Vec<A, 4> accumulators[8][2] = {};
  A row_sum = 0;
  const auto fetch = [&](int step) {
    const int depth = smaller(p.k - int64_t{step} * Loader::kDepth, Loader::kDepth);
    a.fetch(depth), b.fetch(depth);
  };
  if (work.k_begin < work.k_end) fetch(work.k_begin);
  for (int step = work.k_begin; step < work.k_end; ++step) {
    auto &a_tile = a_tiles[step % 2], &b_tile = b_tiles[step % 2];
    a.deposit(a_tile), b.deposit(b_tile);
    __syncthreads();
    if (step + 1 < work.k_end) fetch(step + 1);
    FASTOPS_UNROLL
    for (int k = 0; k < Loader::kDepth; ++k) {
      const Vec<A, 4> left[2] = {load_aligned<4>(&a_tile.values[k][row]).unpack(), load_aligned<4>(&a_tile.values[k][row + 64]).unpack()};
      const Vec<A, 4> right[2] = {load_aligned<4>(&b_tile.values[k][col]).unpack(), load_aligned<4>(&b_tile.values[k][col + 64]).unpack()};
      FASTOPS_UNROLL
      for (int i = 0; i < 16; ++i) accumulators[i / 2][i % 2] += right[i % 2] * left[i / 8][i / 2 % 4];
    }
    if (p.row_sums && work.column == 0 && threadIdx.x < kSide) {
      for (int k = 0; k < Loader::kDepth; ++k) row_sum += a_tile.values[k][threadIdx.x];
    }
  }

  if (p.row_sums && threadIdx.x < kSide && work.m + threadIdx.x < p.m) {
    p.row_sums.as<A>()[work.share * p.m + work.m + threadIdx.x] = row_sum;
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
