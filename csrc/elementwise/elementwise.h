#pragma once

#include "common/activation.h"
#include "common/gpu.h"
#include "common/strided.h"

namespace fastops {

// The operands of each activation launcher have one dtype.
void activate(const Gpu& gpu, Activation activation, const Shape& shape, const Strided& y, const Strided& x);

void activate_backward(const Gpu& gpu, Activation activation, const Shape& shape, const Strided& grad_x,
                       const Strided& grad_y, const Strided& x);

void gate(const Gpu& gpu, Activation activation, const Shape& shape, const Strided& y, const Strided& gate,
          const Strided& up);

void gate_backward(const Gpu& gpu, Activation activation, const Shape& shape, const Strided& grad_gate,
                   const Strided& grad_up, const Strided& grad_y, const Strided& gate, const Strided& up);

// `out` and `a` have one dtype. `b` has the same, or a half type beside float32.
void add(const Gpu& gpu, const Shape& shape, const Strided& out, const Strided& a, const Strided& b);
void mul(const Gpu& gpu, const Shape& shape, const Strided& out, const Strided& a, const Strided& b);

}  // namespace fastops
