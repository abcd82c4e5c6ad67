// Max and average pooling over two dimensions.
#pragma once

#include "common/dtype.h"
#include "common/gpu.h"

namespace fastops {

// How the windows lie along one dimension. With a kernel of 0 they are adaptive: they share the input out evenly.
struct PoolAxis {
  int in, out;
  int kernel = 0, stride = 1, padding = 0, dilation = 1;

  constexpr bool is_adaptive() const { return kernel == 0; }
  constexpr int span() const { return (kernel - 1) * dilation + 1; }
};

// Dense tensors of [images, height, width, channels]. Each plane of an NCHW tensor is an image with one channel.
struct PoolShape {
  int64_t images, channels;
  PoolAxis down, across;
};

// Where each maximum came from: either its position in the plane, as torch gives it, or in one byte its position in the
// window. Both may be null in a forward pass.
struct Winners {
  int64_t* in_plane;
  uint8_t* in_window;
};

constexpr int kLargestByteWindow = 256;

// A batch norm with ReLU keeps the order of a channel's values, or under a negative weight reverses it. So a max pool
// that follows can run first, and leave the norm a fraction of the pixels. Given that weight, y is the x that wins.
void max_pool(const Gpu& gpu, const PoolShape& shape, Buffer x, Buffer y, Winners winners, Buffer weight = {});

// Such a norm still takes its statistics from all of x, and this is what the gradient loses through them.
struct NormStatistics {
  Buffer x;                       // absent if there is no such norm
  Buffer weight;                  // optional
  Buffer mean, variance;          // of x
  Buffer grad_weight, grad_bias;  // whether or not the norm has these parameters
  double eps;
  Buffer terms;  // workspace: [3, channels], in the accumulator's dtype
};

void max_pool_backward(const Gpu& gpu, const PoolShape& shape, Buffer grad_y, Buffer grad_x, Winners winners,
                       const NormStatistics& norm = {});

// Bytes at any strides, whose dimensions are given from the outermost to the innermost of `packed`.
struct ScatteredWinners {
  const uint8_t* bytes;
  int64_t sizes[4], strides[4];
};

void pack_winners(const Gpu& gpu, const ScatteredWinners& scattered, uint8_t* packed, int64_t count);

// What a window's sum is divided by: `fixed`, or if that is 0, the window's size.
struct AverageDivisor {
  int64_t fixed;
  bool counts_padding;
};

void average_pool(const Gpu& gpu, const PoolShape& shape, Buffer x, Buffer y, AverageDivisor divisor);
void average_pool_backward(const Gpu& gpu, const PoolShape& shape, Buffer grad_y, Buffer grad_x,
                           AverageDivisor divisor);

}  // namespace fastops
