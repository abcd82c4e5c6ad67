// How every pooling kernel is mapped: a thread computes one pixel of the result, for 16 bytes of channels or for one.
//
// Both directions gather, so there are no atomics. Neighbouring windows overlap in L1 and L2.
#pragma once

#include "common/divider.h"
#include "common/memory.cuh"
#include "common/runtime/launch.cuh"
#include "pool/pool.h"

namespace fastops {

constexpr int kPoolThreads = 256;

// begin, begin + step, ... below end
struct Range {
  int begin, end, step = 1;

  FASTOPS_DEVICE int size() const { return end - begin; }
};

struct Axis : PoolAxis {
  Divider by_stride{stride};

  FASTOPS_DEVICE int start_of(int output) const { return output * stride - padding; }

  FASTOPS_DEVICE Range inputs_of(int output) const {
    int begin = start_of(output);
    const int end = smaller(begin + span(), in);
    while (begin < 0) begin += dilation;
    return {begin, end, dilation};
  }

  // Those whose span covers the input.
  FASTOPS_DEVICE Range outputs_of(int input) const {
    const int last_start = input + padding;
    return {int(by_stride.quotient_of_small(larger(last_start - span() + stride, 0))),
            smaller(int(by_stride.quotient_of_small(last_start)) + 1, out)};
  }
};

struct Pixel {
  int64_t image;
  int row, col, channel;
};

// One of the two tensors, as a kernel addresses it.
struct Planes {
  int height, width;
  int64_t channels;

  FASTOPS_DEVICE int64_t image_size() const { return height * width * channels; }

  FASTOPS_DEVICE int64_t offset(const Pixel& at, int row, int col) const {
    return (at.image * height * width + (row * width + col)) * channels + at.channel;
  }
};

enum class Writes { outputs, inputs };

// A thread may take the same pixel of several images, which spares most of the work on indices.
template <int kLanes, int kImages = 1>
struct PoolGrid {
  Axis down, across;
  Planes source, result;
  int64_t images, threads;
  Divider by_vectors, by_width, by_height;

  PoolGrid(const PoolShape& shape, Writes writes)
      : PoolGrid(shape, planes(shape, writes == Writes::inputs), planes(shape, writes == Writes::outputs)) {}

  LaunchShape launch_shape() const { return {.blocks = ceil_div(threads, kPoolThreads), .threads = kPoolThreads}; }

  // Times kLanes, it is the offset of the result of a thread with one image.
  FASTOPS_DEVICE int64_t thread() const { return int64_t{blockIdx.x} * kPoolThreads + threadIdx.x; }

  FASTOPS_DEVICE Pixel pixel() const {
    int64_t rest = thread();
    const int vector = by_vectors.split(rest), col = by_width.split(rest), row = by_height.split(rest);
    return {rest * kImages, row, col, vector * kLanes};
  }

 private:
  static Planes planes(const PoolShape& shape, bool pooled) {
    return {pooled ? shape.down.out : shape.down.in, pooled ? shape.across.out : shape.across.in, shape.channels};
  }

  PoolGrid(const PoolShape& shape, Planes source, Planes result)
      : down{shape.down},
        across{shape.across},
        source(source),
        result(result),
        images(shape.images),
        threads(ceil_div(images, kImages) * result.height * result.width * (shape.channels / kLanes)),
        by_vectors(shape.channels / kLanes),
        by_width(result.width),
        by_height(result.height) {}
};

// A thread's channels, as they lie in memory.
template <typename T, int kLanes>
struct Lanes {
  std::conditional_t<kLanes == 1, T, Packed<T, larger(kLanes, 2)>> stored;

  static FASTOPS_DEVICE Lanes& at(Buffer tensor, int64_t offset) {
    return *reinterpret_cast<Lanes*>(tensor.as<T>() + offset);
  }

  static FASTOPS_DEVICE Lanes of(const Vec<Accumulator<T>, kLanes>& values) {
    if constexpr (kLanes == 1) {
      return {narrow<T>(values[0])};
    } else {
      return {pack<T>(values)};
    }
  }

  FASTOPS_DEVICE Vec<Accumulator<T>, kLanes> unpack() const {
    if constexpr (kLanes == 1) {
      return {widen(stored)};
    } else {
      return stored.unpack();
    }
  }
};

// Calls fold(row, col, fetch(row, col)) in reading order, with kBatch fetches in flight.
template <int kBatch, typename Fetch, typename Fold>
FASTOPS_DEVICE void each_pixel(Range rows, Range cols, Fetch&& fetch, Fold&& fold) {
  for (int row = rows.begin; row < rows.end; row += rows.step) {
    for (int first = cols.begin; first < cols.end; first += kBatch * cols.step) {
      decltype(fetch(0, 0)) fetched[kBatch];
      FASTOPS_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (const int col = first + i * cols.step; col < cols.end) fetched[i] = fetch(row, col);
      }
      FASTOPS_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (const int col = first + i * cols.step; col < cols.end) fold(row, col, fetched[i]);
      }
    }
  }
}

// Calls visit(T{}, grid), with vectors of channels if every pixel of `source` starts on 16 bytes.
template <int kImages = 1, typename Visit>
void with_pool_grid(const PoolShape& shape, Writes writes, Buffer source, bool allows_vectors, Visit&& visit) {
  with_float_type(source.dtype, [&]<typename T>(T) {
    const bool is_aligned = shape.channels % kVectorWidth<T> == 0 && reinterpret_cast<uintptr_t>(source.data) % 16 == 0;
    if (allows_vectors && is_aligned) return visit(T{}, PoolGrid<kVectorWidth<T>, kImages>(shape, writes));
    visit(T{}, PoolGrid<1, kImages>(shape, writes));
  });
}

}  // namespace fastops
