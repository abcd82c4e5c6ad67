#pragma once

#include <optional>

#include "common/gpu.h"
#include "common/strided.h"

namespace fastops {

// The activations, and their names in the same order.
enum class CurveKind {
  relu,
  relu2,
  relu6,
  leaky_relu,
  elu,
  gelu,
  gelu_tanh,
  silu,
  mish,
  softplus,
  sigmoid,
  tanh,
  hardswish,
  hardsigmoid,
  sigmoid_output,  // These two give the derivative from an output, which is what PyTorch keeps.
  tanh_output
};
constexpr const char* kCurveNames[] = {"relu",      "relu2",       "relu6",          "leaky_relu", "elu",     "gelu",
                                       "gelu_tanh", "silu",        "mish",           "softplus",   "sigmoid", "tanh",
                                       "hardswish", "hardsigmoid", "sigmoid_output", "tanh_output"};

struct Curve {
  CurveKind kind;
  double alpha = 0;      // leaky_relu's negative_slope, elu's alpha, or softplus's beta
  double threshold = 0;  // softplus's
};

// The operands of each activation launcher have one dtype. y may be x.
void activate(const Gpu& gpu, Curve curve, const Shape& shape, const Strided& y, const Strided& x,
              const std::optional<Strided>& bias);

void activate_backward(const Gpu& gpu, Curve curve, const Shape& shape, const Strided& grad_x, const Strided& grad_y,
                       const Strided& x, const std::optional<Strided>& bias);

// The gate's curve is silu, gelu or gelu_tanh.
void gate(const Gpu& gpu, CurveKind kind, const Shape& shape, const Strided& y, const Strided& gate, const Strided& up);

void gate_backward(const Gpu& gpu, CurveKind kind, const Shape& shape, const Strided& grad_gate, const Strided& grad_up,
                   const Strided& grad_y, const Strided& gate, const Strided& up);

// `out` and `a` have one dtype. `b` has the same, or a half type beside float32.
void add(const Gpu& gpu, const Shape& shape, const Strided& out, const Strided& a, const Strided& b);
void mul(const Gpu& gpu, const Shape& shape, const Strided& out, const Strided& a, const Strided& b);

}  // namespace fastops
