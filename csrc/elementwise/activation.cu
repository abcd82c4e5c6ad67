// y = f(x), and its gradient.
#include "common/activation.cuh"
#include "common/map.cuh"
#include "elementwise/elementwise.h"

namespace fastops {

template <typename Function>
struct ActivationForward {
  template <typename A>
  FASTOPS_DEVICE A operator()(A x) const {
    return Function::at(x).value;
  }
};

template <typename Function>
struct ActivationBackward {
  template <typename A>
  FASTOPS_DEVICE A operator()(A grad_y, A x) const {
    return grad_y * Function::at(x).slope;
  }
};

void activate(const Gpu& gpu, Activation activation, const Shape& shape, const Strided& y, const Strided& x) {
  with_float_type(x.buffer.dtype, [&]<typename T>(T) {
    with_activation(activation, [&]<typename Function>(Function) {
      launch_map<MapTypes<T>>(gpu, shape, ActivationForward<Function>{}, y, x);
    });
  });
}

void activate_backward(const Gpu& gpu, Activation activation, const Shape& shape, const Strided& grad_x,
                       const Strided& grad_y, const Strided& x) {
  with_float_type(x.buffer.dtype, [&]<typename T>(T) {
    with_activation(activation, [&]<typename Function>(Function) {
      launch_map<MapTypes<T>>(gpu, shape, ActivationBackward<Function>{}, grad_x, grad_y, x);
    });
  });
}

}  // namespace fastops
