// Batch norm, fused with a residual and an activation; and group norm, which differs only in how sums are merged.
#pragma once

#include <optional>

#include "common/activation.h"
#include "common/dtype.h"
#include "common/gpu.h"

namespace fastops {

// A dense tensor of [samples, outer, channels, inner]. With its channels last, `inner` is 1. Each sample has statistics
// of its own, so in batch norm there is one.
struct ChannelShape {
  int64_t outer, channels, inner, samples = 1;

  constexpr int64_t per_channel() const { return outer * inner; }
};

// How many partial results a pass over such a tensor leaves for each channel of a sample.
int64_t parts_of(const Gpu& gpu, const ChannelShape& shape, DType dtype);

// moments is [samples, parts_of(), 3, channels]: each part's count, mean, and sum of squared deviations from that mean.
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

// Gives each channel of each sample the mean and the variance of its group.
void merge_group_moments(const Gpu& gpu, const StatisticsParams& p, int64_t groups);

// z = (x - mean) * rsqrt(variance + eps) * weight + bias + residual;  y = activation(z)
struct Normalization {
  ChannelShape shape;
  Buffer x, residual;
  Buffer mean, variance;  // [samples, channels]
  Buffer weight, bias;
  double eps;
  std::optional<Activation> activation;
  int64_t groups = 0;  // of a group norm
};

// Where ReLU let values through: a byte for each 16 bytes of y, with a bit for each element. Only for channels that are
// last, and in whole vectors.
struct Signs {
  uint8_t* bytes = nullptr;
};

// For a half type, y may be float32, and then so is its gradient. That rules out a residual.
void batch_norm_forward(const Gpu& gpu, const Normalization& norm, Buffer y, Signs signs);

struct ChannelGradients {
  Buffer grad_y, other_grad_y;  // The gradient of y is their sum.
  Buffer y;                     // tells ReLU's derivative, in place of the residual
  Signs signs;                  // the same, in place of y
  Buffer grad_z;                // needed with any of other_grad_y, y, the signs and the residual
  Buffer grad_x, grad_weight, grad_bias;
  Buffer partial_sums;  // workspace: [samples, parts_of(), 2, channels]
  // Workspace: [2, samples, channels]. What grad_x loses through the statistics is the first, plus the second times
  // (x - mean). Absent where they are constants.
  Buffer through_statistics;
};

void batch_norm_gradients(const Gpu& gpu, const Normalization& norm, const ChannelGradients& p);

// A step of that: from so many partial sums of each sample, the parameters' gradients and a batch norm's
// through_statistics.
void merge_gradients(const Gpu& gpu, const Normalization& norm, const ChannelGradients& p, int64_t parts);

// The step before, for a group norm: fills through_statistics, and scales each partial sum of g * (x - mean) by its
// rstd.
void merge_group_gradients(const Gpu& gpu, const Normalization& norm, const ChannelGradients& p, int64_t parts);

// y = relu(the sum of two batch norms), of one shape. Neither has a residual or an activation.
struct NormPair {
  Normalization main, shortcut;
};

void norm_pair_forward(const Gpu& gpu, const NormPair& pair, Buffer y);

// The gradients of y, and grad_z, are those of `main`.
void norm_pair_gradients(const Gpu& gpu, const NormPair& pair, const ChannelGradients& main,
                         const ChannelGradients& shortcut);

}  // namespace fastops
