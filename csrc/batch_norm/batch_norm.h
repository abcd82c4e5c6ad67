// Batch normalisation, fused with a residual and an activation.
#pragma once

#include <optional>

#include "common/activation.h"
#include "common/dtype.h"
#include "common/gpu.h"

namespace fastops {

// A dense tensor of [outer, channels, inner]. With its channels last, `inner` is 1.
struct ChannelShape {
  int64_t outer, channels, inner;

  constexpr int64_t per_channel() const { return outer * inner; }
};

// How many partial results a pass over such a tensor leaves for each channel.
int64_t parts_of(const Gpu& gpu, const ChannelShape& shape, DType dtype);

// moments is [parts_of(), 3, channels]: each part's count, mean, and sum of squared deviations from that mean.
void take_moments(const Gpu& gpu, const ChannelShape& shape, Buffer x, Buffer moments);

struct StatisticsParams {
  Buffer moments;
  int64_t parts;
  ChannelShape shape;
  Buffer mean, variance;
  Buffer running_mean, running_variance;
  int64_t* batches;  // counts the calls; may be null
  double momentum;
  bool cumulative;  // The momentum is then 1 / batches.
};

void merge_moments(const Gpu& gpu, const StatisticsParams& p);

// z = (x - mean) * rsqrt(variance + eps) * weight + bias + residual;  y = activation(z)
struct Normalization {
  ChannelShape shape;
  Buffer x, residual;
  Buffer mean, variance, weight, bias;
  double eps;
  std::optional<Activation> activation;
};

// Where ReLU let values through: a byte for each 16 bytes of y, with a bit for each element. Only for channels that are
// last, and in whole vectors.
struct Signs {
  uint8_t* bytes = nullptr;
};

void normalize_channels(const Gpu& gpu, const Normalization& norm, Buffer y, Signs signs);

struct ChannelGradients {
  Buffer grad_y, other_grad_y;  // The gradient of y is their sum.
  Buffer y;                     // tells ReLU's slope, in place of the residual
  Signs signs;                  // the same, in place of y
  Buffer grad_z;                // needed with any of other_grad_y, y, the signs and the residual
  Buffer grad_x, grad_weight, grad_bias;
  Buffer partial_sums;  // workspace: [parts_of(), 2, channels]
  Buffer mean_sums;     // workspace: [2, channels]; absent where the statistics are constants
};

void normalize_channels_backward(const Gpu& gpu, const Normalization& norm, const ChannelGradients& p);

}  // namespace fastops
