#pragma once

#include "common/gpu.h"
#include "common/strided.h"
#include "common/total.h"
#include "common/upstream.h"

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
  Buffer grad;                        // [rows, classes], contiguous, optional
  Upstream scale;
};

void cross_entropy(const Gpu& gpu, const CrossEntropyParams& p);

struct SoftLabelParams {
  Buffer logits, target;  // [rows, classes], contiguous
  Buffer class_weight;
  int64_t rows, classes;
  double smoothing, softcap, z_loss;
  Buffer losses, grad, grad_target;  // Each is optional.
  Upstream scale;
};

void soft_cross_entropy(const Gpu& gpu, const SoftLabelParams& p);

// With `losses`, reads x. Without, x is the gradient to write, and must be contiguous.
struct NllParams {
  Labels labels;  // [batch, inner]
  Buffer x;       // [batch, classes, inner]
  int64_t strides[3], inner;
  Buffer losses;
  Upstream scale;
};

void nll(const Gpu& gpu, const NllParams& p);

// A label's weight is its class's, or 0 if it is ignored.
void reduce_losses(const Gpu& gpu, const Labels& labels, Buffer losses, const Total& total);

// out = x * first[0] * second[0] * constant, with one rounding. x is in the accumulator type.
void rescale(const Gpu& gpu, const Shape& shape, const Strided& out, const Strided& x, Buffer first, Buffer second,
             double constant);

}  // namespace fastops
