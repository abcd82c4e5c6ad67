// Losses that compare an input with a target element by element.
#pragma once

#include "common/gpu.h"
#include "common/strided.h"
#include "common/total.h"

namespace fastops {

// The absolute error is smooth_l1 with a beta of zero.
enum class Distance { squared, smooth_l1, logistic };

// Every operand is broadcast to `shape`. An absent one has a null buffer.
struct PointwiseLoss {
  Distance distance;
  double beta;
  Shape shape;
  Strided input, target, weight, positive_weight;
};

void pointwise_losses(const Gpu& gpu, const PointwiseLoss& p, const Strided& losses);

void pointwise_total(const Gpu& gpu, const PointwiseLoss& p, const Total& total);

// With a `factor`, `grad` is a scalar that multiplies it. Either gradient may be absent.
void pointwise_backward(const Gpu& gpu, const PointwiseLoss& p, const Strided& grad, Buffer factor,
                        const Strided& grad_input, const Strided& grad_target);

}  // namespace fastops
