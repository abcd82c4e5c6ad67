#pragma once

#include "common/gpu.h"
#include "common/strided.h"

namespace fastops {

struct Labels {
  Buffer target;        // [rows]
  Buffer class_weight;  // [classes], optional
  int64_t rows, classes;
  int64_t ignore_index;
};

struct CrossEntropyParams {
  Labels labels;
  Buffer logits;
  int64_t logits_stride;
  double smoothing, softcap, z_loss;  // Zero switches each off.
  Buffer losses;                      // [rows] in the accumulator type, optional
  Buffer grad;                        // optional, and may be the logits themselves
  int64_t grad_stride;
  // A row's gradient is multiplied by row_scale[row * row_scale_stride] * shared_scale[0] * constant_scale.
  Buffer row_scale, shared_scale;  // optional
  int64_t row_scale_stride;
  double constant_scale;
};

void cross_entropy(const Gpu& gpu, const CrossEntropyParams& p);

struct ReduceLossesParams {
  Labels labels;
  Buffer losses;
  Buffer loss;    // the sum, or the mean over the labels' weights
  Buffer factor;  // d loss / d losses[row]: 0 if every label is ignored
  bool mean;
};

void reduce_losses(const Gpu& gpu, const ReduceLossesParams& p);

// out = x * first[0] * second[0] * constant, with one rounding. x is in the accumulator type.
void rescale(const Gpu& gpu, const Shape& shape, const Strided& out, const Strided& x, Buffer first, Buffer second,
             double constant);

}  // namespace fastops
