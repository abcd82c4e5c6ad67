// y = f(gate) * up, and its gradients: SwiGLU and GeGLU.
#include "common/activation.cuh"
#include "common/map.cuh"
#include "elementwise/elementwise.h"

namespace fastops {

template <typename Function>
struct GateForward {
  template <typename A>
  FASTOPS_DEVICE A operator()(A gate, A up) const {
    return Function::at(gate).value * up;
  }
};

template <typename Function>
struct GateBackward {
  template <typename A>
  FASTOPS_DEVICE Vec<A, 2> operator()(A grad_y, A gate, A up) const {
    const auto [value, derivative] = Function::at(gate);
    return {grad_y * up * derivative, grad_y * value};
  }
};

template <typename Visit>
static void with_gate(CurveKind kind, Visit&& visit) {
  if (kind == CurveKind::silu) return visit(Silu{});
  if (kind == CurveKind::gelu) return visit(Gelu{});
  if (kind == CurveKind::gelu_tanh) return visit(GeluTanh{});
  throw std::invalid_argument("fastops: a gate is silu, gelu or gelu_tanh");
}

void gate(const Gpu& gpu, CurveKind kind, const Shape& shape, const Strided& y, const Strided& gate,
          const Strided& up) {
  with_float_type(y.buffer.dtype, [&]<typename T>(T) {
    with_gate(kind, [&]<typename Function>(Function) {
      launch_map<MapTypes<T>>(gpu, shape, GateForward<Function>{}, y, gate, up);
    });
  });
}

void gate_backward(const Gpu& gpu, CurveKind kind, const Shape& shape, const Strided& grad_gate, const Strided& grad_up,
                   const Strided& grad_y, const Strided& gate, const Strided& up) {
  with_float_type(gate.buffer.dtype, [&]<typename T>(T) {
    with_gate(kind, [&]<typename Function>(Function) {
      launch_map<MapTypes<T>, 2>(gpu, shape, GateBackward<Function>{}, grad_gate, grad_up, grad_y, gate, up);
    });
  });
}

}  // namespace fastops
