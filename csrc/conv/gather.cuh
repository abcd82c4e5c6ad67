// The implicit GEMMs of the sm80 and simt paths. They differ only in the Product that multiplies a stage.
//
// Threads gather 16-byte vectors of x into shared memory, each from its own pixel and tap, so taps and channels form
// one dimension with no gaps between them. A block owns 128 by kN results, 64 by 32 to a warp. Bound by the Product:
// 2 * pixels * out_channels * taps * in_channels operations.
#pragma once

#include "common/residency.h"
#include "common/runtime/launch.cuh"
#include "common/shared_tile.cuh"
#include "conv/methods.h"
#include "conv/moments.cuh"
#include "conv/patches.h"

namespace fastops::conv {

constexpr int kGatherM = 128;

template <typename T>
constexpr int kStageDepth = 128 / sizeof(T);

// Four strips of 16 by 32, each laid out as mma.sync leaves it.
template <typename T>
using WarpResults = Accumulator<T>[4][16];

// A place along the dimension of taps and channels.
struct FilterPlace {
  int plane, row, col, channel;
  bool exists;

  FASTOPS_DEVICE FilterPlace(const Problem& p, unsigned index) {
    const unsigned pitch = p.in_pitch(), tap = index / pitch, line = tap / p.cols.taps;
    plane = p.planes.taps == 1 ? 0 : line / p.rows.taps, row = line - plane * p.rows.taps;
    col = tap % p.cols.taps, channel = index % pitch, exists = int(tap) < p.taps();
  }
};

// One thread's share of the vectors in a tile: one column of them.
template <typename T, int kRows, int kCols, int kThreads>
struct TileShare {
  static constexpr int kLanes = kCols / kVectorWidth<T>, kCount = kRows * kLanes / kThreads;
  static FASTOPS_DEVICE int row(int i) { return threadIdx.x / kLanes + i * (kThreads / kLanes); }
  static FASTOPS_DEVICE int col() { return threadIdx.x % kLanes * kVectorWidth<T>; }

  // Starts filling the i-th of them, with zeros unless the source exists.
  static FASTOPS_DEVICE void fill(SharedTile<T, kRows, kCols>& tile, int i, const T* source, bool exists) {
    T* place = tile.at(row(i), col());
    if constexpr (ptx::kHasSm80) {
      ptx::copy_async(ptx::shared_address(place), source, exists ? 16 : 0);
    } else {
      store_aligned(place, exists ? load_aligned<kVectorWidth<T>>(source) : Packed<T, kVectorWidth<T>>{});
    }
  }
};

template <typename T, typename Product, int kN>
struct Gather {
  static constexpr int kThreads = 2 * kN, kDepth = kStageDepth<T>, kStages = Product::kStages;
  static constexpr int kSharedBytes = larger(kStages * (kGatherM + kN) * kDepth, kGatherM* kN) * sizeof(T);

  // Transposed, a tile's rows run along the depth.
  template <bool kTransposed>
  struct Stage {
    SharedTile<T, kTransposed ? kDepth : kGatherM, kTransposed ? kGatherM : kDepth> a;
    SharedTile<T, kTransposed ? kDepth : kN, kTransposed ? kN : kDepth> b;
  };

  static FASTOPS_DEVICE int warp_m() { return threadIdx.x / kWarpSize % 2 * 64; }
  static FASTOPS_DEVICE int warp_n() { return threadIdx.x / (2 * kWarpSize) * 32; }

  template <bool kTransposed, typename Fetch>
  static FASTOPS_DEVICE void multiply(WarpResults<T>& results, int steps, Fetch&& fetch) {
    auto* stages = dynamic_shared<Stage<kTransposed>>();
#pragma unroll 1
    for (int step = 1 - kStages; step < steps; ++step) {
      if constexpr (ptx::kHasSm80) ptx::await_copies<kStages - 2>();
      __syncthreads();
      const int ahead = step + kStages - 1;
      if (ahead < steps) fetch(ahead, stages[ahead % kStages]);
      if constexpr (ptx::kHasSm80) ptx::commit_copies();
      if (step >= 0) Product::template add<kTransposed>(results, stages[step % kStages], warp_m(), warp_n());
    }
  }

  // m counts the pixels of a patch, n the output channels, and the depth taps and input channels.
  static FASTOPS_DEVICE void fprop(const Problem& p, const Patches& patches) {
    using OfX = TileShare<T, kGatherM, kDepth, kThreads>;
    using OfW = TileShare<T, kN, kDepth, kThreads>;
    const uint32_t tiles = ceil_div(p.out_channels, kN), patch = blockIdx.x / tiles / p.groups;
    const int first_channel = blockIdx.x % tiles * kN, group = blockIdx.x / tiles % p.groups;
    const Pixel corner = patches.corner(patch);

    Pixel origins[OfX::kCount];  // A pixel past the end repeats the corner, and is never stored.
    const T* sources[OfX::kCount];
    FASTOPS_UNROLL
    for (int i = 0; i < OfX::kCount; ++i) {
      const Pixel mine = corner + patches.within(OfX::row(i)), pixel = patches.has(mine) ? mine : corner;
      origins[i] = {pixel.image, p.rows.at(pixel.row), p.cols.at(pixel.col), p.planes.at(corner.plane)};
      sources[i] = p.x.at<T>(origins[i], group);
    }

    WarpResults<T> results = {};
    multiply<false>(results, ceil_div(p.filter_size(), kDepth), [&](int step, auto& stage) FASTOPS_INLINE {
      const FilterPlace place(p, step * kDepth + OfX::col());
      const Pixel shift{0, place.row * p.rows.dilation, place.col * p.cols.dilation, place.plane * p.planes.dilation};
      const bool has_plane = place.exists && p.planes.has_input(p.planes.at(corner.plane, place.plane));
      const int64_t offset = p.x.offset(shift) + place.channel;
      FASTOPS_UNROLL
      for (int i = 0; i < OfX::kCount; ++i) {
        const Pixel pixel = origins[i] + shift;
        OfX::fill(stage.a, i, sources[i] + offset,
                  has_plane && p.rows.has_input(pixel.row) && p.cols.has_input(pixel.col));
      }
      FASTOPS_UNROLL
      for (int i = 0; i < OfW::kCount; ++i) {
        const int filter = first_channel + OfW::row(i);
        OfW::fill(stage.b, i, p.w.at<T>({filter, place.row, place.col, place.plane}, group) + place.channel,
                  place.exists && filter < p.out_channels);
      }
    });
    finish_patch(results, p, patches, patch, group, first_channel);
  }

  // The results pass through shared memory, from where they leave as whole vectors, and the moments read columns.
  static FASTOPS_DEVICE void finish_patch(const WarpResults<T>& results, const Problem& p, const Patches& patches,
                                          uint32_t patch, int group, int first_channel) {
    using A = Accumulator<T>;
    using OfY = TileShare<T, kGatherM, kN, kThreads>;
    auto& tile = *dynamic_shared<SharedTile<T, kGatherM, kN>>();
    const int channels = p.out_channels - first_channel, among_all = group * p.out_channels + first_channel;
    __syncthreads();
    FASTOPS_UNROLL
    for (int i = 0; i < 16; i += 2) {
      const int col = warp_n() + accumulator_col(i);
      const auto bias = Vec<A, 2>::from(
          [&](int j) { return p.bias && col + j < channels ? read<A>(p.bias, among_all + col + j) : 0; });
      FASTOPS_UNROLL
      for (int strip = 0; strip < 4; ++strip) {
        const Vec<A, 2> pair{results[strip][i], results[strip][i + 1]};
        store_aligned(tile.at(warp_m() + 16 * strip + accumulator_row(i), col), pack<T>(pair + bias));
      }
    }
    __syncthreads();

    const Pixel corner = patches.corner(patch);
#pragma unroll 4
    for (int i = 0; i < OfY::kCount; ++i) {
      const Pixel pixel = corner + patches.within(OfY::row(i));
      if (!patches.has(pixel) || OfY::col() >= channels) continue;
      store_aligned(p.y.at<T>(pixel, group) + first_channel + OfY::col(),
                    load_aligned<kVectorWidth<T>>(tile.at(OfY::row(i), OfY::col())));
    }

    const int col = threadIdx.x % kN, half = threadIdx.x / kN;
    if (!p.moments || col >= channels) return;
    const bool is_whole = patches.pixels_from(corner) == kGatherM;
    PivotedSums<A> sums{widen(*tile.at(0, col))};
    int count = 0;
#pragma unroll 8
    for (int i = 0; i < kGatherM / 2; ++i) {
      const int row = half * kGatherM / 2 + i;
      if (is_whole || patches.has(corner + patches.within(row))) sums.add(widen(*tile.at(row, col))), ++count;
    }
    sums.write(p.moments, 2 * int64_t{patch} + half, p.groups * p.out_channels, among_all + col, count);
  }

  // m counts taps and input channels, n the output channels, and the depth the pixels of one patch after another.
  static FASTOPS_DEVICE void wgrad(const Problem& p, const Patches& patches, int splits) {
    using OfX = TileShare<T, kDepth, kGatherM, kThreads>;
    using OfY = TileShare<T, kDepth, kN, kThreads>;
    const int size = p.filter_size();
    const uint32_t across = ceil_div(p.out_channels, kN), down = ceil_div(size, kGatherM),
                   matrix = blockIdx.x / (across * down);
    const int first_channel = blockIdx.x % across * kN, first_place = blockIdx.x / across % down * kGatherM;
    const int group = matrix % p.groups, channel = first_channel + OfY::col();
    const Split split(patches, splits, matrix / p.groups);
    const FilterPlace place(p, first_place + OfX::col());

    WarpResults<T> results = {};
    multiply<true>(results, split.count, [&](int step, auto& stage) FASTOPS_INLINE {
      const Pixel corner = patches.corner(split.first + step);
      const int plane = p.planes.at(corner.plane, place.plane);
      const bool has_plane = place.exists && p.planes.has_input(plane);
      FASTOPS_UNROLL
      for (int i = 0; i < OfX::kCount; ++i) {
        const Pixel pixel = corner + patches.within(OfX::row(i));
        const Pixel source{pixel.image, p.rows.at(pixel.row, place.row), p.cols.at(pixel.col, place.col), plane};
        const bool exists =
            has_plane && patches.has(pixel) && p.rows.has_input(source.row) && p.cols.has_input(source.col);
        OfX::fill(stage.a, i, p.x.at<T>(source, group) + place.channel, exists);
      }
      FASTOPS_UNROLL
      for (int i = 0; i < OfY::kCount; ++i) {
        const Pixel pixel = corner + patches.within(OfY::row(i));
        OfY::fill(stage.b, i, p.y.at<T>(pixel, group) + channel, patches.has(pixel) && channel < p.out_channels);
      }
    });

    auto* filters = static_cast<Accumulator<T>*>(p.w.data) + int64_t{matrix} * p.out_channels * size;
    FASTOPS_UNROLL
    for (int i = 0; i < 64; ++i) {
      const int index = first_place + warp_m() + i / 16 * 16 + accumulator_row(i % 16);
      const int64_t filter = first_channel + warp_n() + accumulator_col(i % 16);
      if (index < size && filter < p.out_channels) filters[filter * size + index] = results[i / 16][i % 16];
    }
  }
};

template <typename T, typename Product, int kN>
__global__ void __launch_bounds__(2 * kN, 1)
    gather_fprop_kernel(const __grid_constant__ Problem p, const __grid_constant__ Patches patches) {
  if constexpr (Product::kIsAvailable) Gather<T, Product, kN>::fprop(p, patches);
}

template <typename T, typename Product, int kN>
__global__ void __launch_bounds__(2 * kN, 1)
    gather_wgrad_kernel(const __grid_constant__ Problem p, const __grid_constant__ Patches patches, int splits) {
  if constexpr (Product::kIsAvailable) Gather<T, Product, kN>::wgrad(p, patches, splits);
}

// Product::with_tile(p, visit) calls visit(T{}, Constant<kN>{}).
template <typename Product>
struct GatherLaunchers {
  template <typename T, int kN>
  static LaunchShape shape(int64_t blocks) {
    return {.blocks = blocks, .threads = 2 * kN, .shared_bytes = Gather<T, Product, kN>::kSharedBytes};
  }

  static int64_t wgrad_tiles(const Problem& p, int n) {
    return int64_t{p.groups} * ceil_div(p.out_channels, n) * ceil_div(p.filter_size(), kGatherM);
  }

  static int64_t moment_parts(const Gpu&, const Problem& p) { return 2 * choose_patches(p, kGatherM).count(); }

  static void fprop(const Gpu& gpu, const Problem& p) {
    const Patches patches = choose_patches(p, kGatherM);
    Product::with_tile(p, [&]<typename T, int kN>(T, Constant<kN>) {
      const int64_t blocks = patches.count() * p.groups * ceil_div(p.out_channels, kN);
      launch(gather_fprop_kernel<T, Product, kN>, gpu, shape<T, kN>(blocks), p, patches);
    });
  }

  static int wgrad_splits(const Gpu& gpu, const Problem& p) {
    int splits;
    Product::with_tile(p, [&]<typename T, int kN>(T, Constant<kN>) {
      // Where a multiprocessor holds one block and not two, that has all of it.
      const int resident = smaller(blocks_that_fit(gpu, Gather<T, Product, kN>::kSharedBytes), 2);
      splits = choose_splits(p, choose_patches(p, kStageDepth<T>), wgrad_tiles(p, kN), resident * gpu.multiprocessors,
                             Product::kClocksPerStage * resident / 2);
    });
    return splits;
  }

  static void wgrad(const Gpu& gpu, const Problem& p, int splits) {
    Product::with_tile(p, [&]<typename T, int kN>(T, Constant<kN>) {
      launch(gather_wgrad_kernel<T, Product, kN>, gpu, shape<T, kN>(splits * wgrad_tiles(p, kN)), p,
             choose_patches(p, kStageDepth<T>), splits);
    });
  }

  static Launchers all() { return {moment_parts, fprop, wgrad_splits, wgrad}; }
};

}  // namespace fastops::conv
