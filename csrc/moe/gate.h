// What lies between an expert's two products.
#pragma once

#include "common/activation.h"
#include "common/dtype.h"

namespace fastops::moe {

// Rows that start on 16 bytes.
struct Rows {
  void* data = nullptr;
  int64_t stride = 0;

  template <typename T>
  constexpr T* at(int64_t row, int64_t col = 0) const {
    return static_cast<T*>(data) + row * stride + col;
  }
  constexpr explicit operator bool() const { return data != nullptr; }
};

// Where a row of the first product has its gate and up values. With `none` it is the hidden row itself.
enum class GateLayout { halves, interleaved, none };

// hidden = activation(alpha * min(gate, limit)) / alpha * (clamp(up, -limit, limit) + up_offset)
template <typename A>
struct GateConstants {
  A alpha, inverse_alpha, limit, up_offset;
  A flat_above;  // The clamps pass no gradient above this: the limit, or the number just below it.
};

enum class GatePass { none, forward, backward };

// Forward makes `hidden` of the preactivations, which it stores if they are not null. Backward reads them. Of the
// hidden values' gradient before its routing weight, it makes each of the last three that is not null.
struct Gate {
  GatePass pass = GatePass::none;
  GateLayout layout;
  Activation activation;
  bool is_plain;  // The constants change nothing.
  GateConstants<float> in_float;
  GateConstants<double> in_double;
  int width;  // of a hidden row
  Rows preactivations;
  Buffer weights;  // each row's routing weight, in the accumulator's type
  Rows hidden;     // In backward, times the routing weight.
  Rows grad_preactivations;
  Rows dots;  // in the accumulator's type: parts of each row's dot(gradient, hidden), which is its weight's gradient

  template <typename A>
  constexpr const GateConstants<A>& constants() const {
    if constexpr (std::is_same_v<A, double>) {
      return in_double;
    } else {
      return in_float;
    }
  }
};

}  // namespace fastops::moe
