#include "binding/call.h"
#include "elementwise/elementwise.h"

namespace fastops {
namespace {

// Checks that an operand has the shape and dtype of `first`.
Strided like(const Call& call, const Tensor& first, const Tensor& operand) {
  const Shape shape = shape_of(first);
  call.require(dtype_of(operand) == dtype_of(first) && shape_of(operand) == shape, "one shape and dtype");
  return call.broadcast(operand, shape);
}

Tensor activation(Tensor x, std::string name) {
  Call call("activation", x);
  Tensor y = call.empty_like(x, dtype_of(x));
  activate(call.gpu(), activation_named(name), shape_of(x), like(call, x, y), like(call, x, x));
  return y;
}

Tensor activation_backward(Tensor grad_y, Tensor x, std::string name) {
  Call call("activation_backward", x);
  Tensor grad_x = call.empty_like(x, dtype_of(x));
  activate_backward(call.gpu(), activation_named(name), shape_of(x), like(call, x, grad_x), like(call, x, grad_y),
                    like(call, x, x));
  return grad_x;
}

Tensor gated_activation(Tensor x, Tensor up, std::string name) {
  Call call("gated_activation", x);
  Tensor y = call.empty_like(x, dtype_of(x));
  gate(call.gpu(), activation_named(name), shape_of(x), like(call, x, y), like(call, x, x), like(call, x, up));
  return y;
}

std::tuple<Tensor, Tensor> gated_activation_backward(Tensor grad_y, Tensor x, Tensor up, std::string name) {
  Call call("gated_activation_backward", x);
  Tensor grad_x = call.empty_like(x, dtype_of(x)), grad_up = call.empty_like(x, dtype_of(x));
  gate_backward(call.gpu(), activation_named(name), shape_of(x), like(call, x, grad_x), like(call, x, grad_up),
                like(call, x, grad_y), like(call, x, x), like(call, x, up));
  return {grad_x, grad_up};
}

Shape broadcast_shape(Shape a, Shape b) {
  if (a.size() < b.size()) std::swap(a, b);
  for (size_t back = 1; back <= b.size(); ++back) {
    if (a[a.size() - back] == 1) a[a.size() - back] = b[b.size() - back];
  }
  return a;
}

template <auto launcher>
Tensor commutative(Tensor a, Tensor b) {
  Call call("arithmetic", a);
  const Shape shape = broadcast_shape(shape_of(a), shape_of(b));
  const bool b_is_wider = size_of(dtype_of(b)) > size_of(dtype_of(a));
  const Tensor &wide = b_is_wider ? b : a, &other = b_is_wider ? a : b;
  Tensor out = shape == shape_of(a) ? call.empty_like(a, dtype_of(wide)) : call.empty(shape, dtype_of(wide));
  launcher(call.gpu(), shape, call.broadcast(out, shape), call.broadcast(wide, shape), call.broadcast(other, shape));
  return out;
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("activation", TORCH_BOX(&activation));
  library.impl("activation_backward", TORCH_BOX(&activation_backward));
  library.impl("gated_activation", TORCH_BOX(&gated_activation));
  library.impl("gated_activation_backward", TORCH_BOX(&gated_activation_backward));
  library.impl("plus", TORCH_BOX(&commutative<add>));
  library.impl("times", TORCH_BOX(&commutative<mul>));
}

}  // namespace fastops
