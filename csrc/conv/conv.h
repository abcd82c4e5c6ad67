// y[image, row, col, k] = bias[k] + sum over taps (r, s) and channels c of
//                         x[image, rows.at(row, r), cols.at(col, s), c] * w[k, r, s, c]
//
// That is fprop. dgrad, the input's gradient, has the same form, so the only other kernel is wgrad, the weight's. In
// three dimensions, planes are one more side.
#pragma once

#include <compare>

#include "common/dtype.h"
#include "common/gpu.h"
#include "common/integer.h"

namespace fastops::conv {

// How one side of y reads x. What lies outside x is zero.
struct Axis {
  int inputs, outputs, taps;
  int stride = 1, offset = 0;
  int dilation = 1;  // negative in an input's gradient

  constexpr int at(int output, int tap = 0) const { return output * stride + offset + tap * dilation; }
  constexpr bool has_input(int index) const { return static_cast<unsigned>(index) < static_cast<unsigned>(inputs); }
  auto operator<=>(const Axis&) const = default;
};

struct Pixel {
  int image, row, col, plane = 0;
  constexpr Pixel operator+(const Pixel& other) const {
    return {image + other.image, row + other.row, col + other.col, plane + other.plane};
  }
};

// Elements in 16 bytes.
constexpr int vector_of(DType dtype) { return 16 / size_of(dtype); }

// A pixel's channels are contiguous, and fill whole, aligned vectors. In an operand that is read, zeros pad them.
// A filter is an image too: its pixels are the taps.
struct Images {
  void* data;
  int64_t image_stride, row_stride, col_stride, group_stride, plane_stride;

  constexpr int64_t offset(const Pixel& pixel, int group = 0) const {
    return pixel.image * image_stride + pixel.row * row_stride + pixel.col * col_stride + pixel.plane * plane_stride +
           group * group_stride;
  }
  template <typename T>
  constexpr T* at(const Pixel& pixel, int group = 0) const {
    return static_cast<T*>(data) + offset(pixel, group);
  }
};

// The first three are the paths of an implicit GEMM. In `depthwise`, channel c of y reads only channel c of x, and
// there is one filter and one group.
enum class Method { simt, sm80, sm90, depthwise };

struct Problem {
  DType dtype;
  Method method;
  int images, groups;
  int in_channels, out_channels;  // of one group
  Axis rows, cols, planes = {1, 1, 1};
  int merged = 1;  // Each group stands for so many of the layer's, and its filters are block-diagonal.
  Images x, w, y;
  bool transposed_filters = false;  // sm90 only: w is [c, r, s, k]
  Buffer bias;
  Buffer moments;  // Optional: [moment_parts()][count, mean, squared deviations][groups * out_channels]

  constexpr bool has_planes() const {
    return planes.inputs > 1 || planes.outputs > 1 || planes.taps > 1 || planes.offset != 0;
  }
  constexpr int taps() const { return planes.taps * rows.taps * cols.taps; }
  constexpr int in_pitch() const { return round_up(in_channels, vector_of(dtype)); }
  constexpr int filter_size() const { return taps() * in_pitch(); }
  constexpr int64_t all_filters_size() const {
    return int64_t{filter_size()} * (method == Method::depthwise ? 1 : groups * out_channels);
  }
};

// Each step is planned first, so that the binding can allocate what it needs.
int64_t moment_parts(const Gpu& gpu, const Problem& p);
void fprop(const Gpu& gpu, const Problem& p);

// Here y is the output's gradient. Each split of the pixels leaves a dense w in the accumulator's dtype, one after
// another from w.data on.
int wgrad_splits(const Gpu& gpu, const Problem& p);
void wgrad(const Gpu& gpu, const Problem& p, int splits);

// Few enough for batch norm to merge in passing, and enough to spread merge_moments() over the GPU.
constexpr int kMomentParts = 32;
void merge_moments(const Gpu& gpu, Buffer parts, int64_t count, int channels, Buffer merged);

// out[slice, col] = sum over the slice's rows of in[row, col]
void sum_rows(const Gpu& gpu, Buffer in, int64_t rows, int64_t cols, int64_t slices, Buffer out);

void fill_with_zeros(const Gpu& gpu, Buffer buffer, int64_t count);

}  // namespace fastops::conv
