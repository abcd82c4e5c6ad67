// A zero of a block-diagonal filter turns another group's NaN or infinity into NaN. So each NaN in y is computed again,
// from its own group alone.
//
// A block takes a patch. It nearly always finds none, and is then bound by memory: y, once.
#include "common/memory.cuh"
#include "common/runtime/launch.cuh"
#include "conv/methods.h"
#include "conv/patches.h"

namespace fastops::conv {

constexpr int kScannedPixels = 64, kScanThreads = 256;

template <typename T>
FASTOPS_DEVICE T one_output(const Problem& p, const Pixel& pixel, int group, int filter) {
  const int width = p.in_channels / p.merged, first = filter / (p.out_channels / p.merged) * width;
  auto sum = p.bias ? read<Accumulator<T>>(p.bias, group * p.out_channels + filter) : 0;
#pragma unroll 1
  for (int tap = 0; tap < p.taps(); ++tap) {
    const int s = tap % p.cols.taps, r = tap / p.cols.taps % p.rows.taps, t = tap / (p.cols.taps * p.rows.taps);
    const Pixel source{pixel.image, p.rows.at(pixel.row, r), p.cols.at(pixel.col, s), p.planes.at(pixel.plane, t)};
    if (!p.rows.has_input(source.row) || !p.cols.has_input(source.col) || !p.planes.has_input(source.plane)) continue;
    const T *x = p.x.at<T>(source, group), *w = p.w.at<T>({0, r, s, t}, group);
#pragma unroll 1
    for (int c = first; c < first + width; ++c) {
      const int64_t place = p.transposed_filters ? c * p.w.image_stride + filter : filter * p.w.image_stride + c;
      sum += widen(x[c]) * widen(w[place]);
    }
  }
  return narrow<T>(sum);
}

template <typename T>
__global__ void __launch_bounds__(kScanThreads, is_half<T> ? 4 : 1)
    recompute_nans_kernel(const __grid_constant__ Problem p, const __grid_constant__ Patches patches) {
  constexpr int kWidth = kVectorWidth<T>;
  const Pixel corner = patches.corner(gridDim.x - 1 - blockIdx.x);  // The last patches are still in L2.
  const uint32_t per_group = ceil_div(p.out_channels, kWidth), per_pixel = per_group * p.groups;
  // visit(pixel, group, first filter, filters), where a pixel past the end repeats the corner but has no filters.
  const auto with_vector = [&](uint32_t index, auto&& visit) FASTOPS_INLINE {
    const Pixel pixel = corner + patches.within(index / per_pixel);
    const int group = index % per_pixel / per_group, first = index % per_group * kWidth;
    const bool exists = patches.has(pixel);
    visit(exists ? pixel : corner, group, first, exists ? smaller(p.out_channels - first, kWidth) : 0);
  };

  bool has_nan = false;
#pragma unroll 4
  for (uint32_t index = threadIdx.x; index < kScannedPixels * per_pixel; index += kScanThreads) {
    with_vector(index, [&](const Pixel& pixel, int group, int first, int count) FASTOPS_INLINE {
      const auto sum = load<kWidth>(p.y.at<T>(pixel, group) + first, count).sum();
      has_nan |= sum != sum;
    });
  }
  if (!has_nan) return;
#pragma unroll 1
  for (uint32_t index = threadIdx.x; index < kScannedPixels * per_pixel; index += kScanThreads) {
    with_vector(index, [&](const Pixel& pixel, int group, int first, int count) FASTOPS_INLINE {
      T* y = p.y.at<T>(pixel, group);
#pragma unroll 1
      for (int filter = first; filter < first + count; ++filter) {
        if (const auto value = widen(y[filter]); value != value) y[filter] = one_output<T>(p, pixel, group, filter);
      }
    });
  }
}

void recompute_nans(const Gpu& gpu, const Problem& p) {
  const Patches patches = choose_patches(p, kScannedPixels);
  with_float_type(p.dtype, [&]<typename T>(T) {
    launch(recompute_nans_kernel<T>, gpu, {.blocks = patches.count(), .threads = kScanThreads}, p, patches);
  });
}

}  // namespace fastops::conv
