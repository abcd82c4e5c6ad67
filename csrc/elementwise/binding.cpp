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

CurveKind curve_named(const Call& call, const std::string& name) {
  const auto found = std::find(std::begin(kCurveNames), std::end(kCurveNames), name);
  call.require(found != std::end(kCurveNames), "a known activation");
  return static_cast<CurveKind>(found - std::begin(kCurveNames));
}

std::optional<Strided> bias_for(const Call& call, const Tensor& x, const MaybeTensor& bias) {
  if (!bias) return std::nullopt;
  call.require(dtype_of(*bias) == dtype_of(x), "a bias of the input's dtype");
  return call.broadcast(*bias, shape_of(x));
}

Tensor activation(Tensor x, MaybeTensor bias, std::string name, double alpha, double threshold) {
  Call call("activation", x);
  Tensor y = call.empty_like(x, dtype_of(x));
  activate(call.gpu(), {curve_named(call, name), alpha, threshold}, shape_of(x), like(call, x, y), like(call, x, x),
           bias_for(call, x, bias));
  return y;
}

void activate_in_place(Tensor x, std::string name, double alpha, double threshold) {
  Call call("activate_in_place", x);
  const Strided both = like(call, x, x);
  activate(call.gpu(), {curve_named(call, name), alpha, threshold}, shape_of(x), both, both, std::nullopt);
}

Tensor activation_backward(Tensor grad_y, Tensor x, MaybeTensor bias, std::string name, double alpha,
                           double threshold) {
  Call call("activation_backward", x);
  Tensor grad_x = call.empty_like(x, dtype_of(x));
  activate_backward(call.gpu(), {curve_named(call, name), alpha, threshold}, shape_of(x), like(call, x, grad_x),
                    like(call, x, grad_y), like(call, x, x), bias_for(call, x, bias));
  return grad_x;
}

// Gate and up: two tensors, or the halves of the first one's last dimension.
std::pair<Tensor, Tensor> gate_and_up(const Call& call, const Tensor& x, const MaybeTensor& up) {
  if (up) return {x, *up};
  Shape shape = shape_of(x);
  const Shape strides = strides_of(x);
  call.require(!shape.empty() && shape.back() % 2 == 0, "an even last dimension");
  shape.back() /= 2;
  return {view_of(x, shape, strides), view_of(x, shape, strides, shape.back() * strides.back())};
}

Tensor gated_activation(Tensor x, MaybeTensor maybe_up, std::string name) {
  Call call("gated_activation", x);
  const auto [first, up] = gate_and_up(call, x, maybe_up);
  Tensor y = maybe_up ? call.empty_like(x, dtype_of(x)) : call.empty(shape_of(first), dtype_of(x));
  gate(call.gpu(), curve_named(call, name), shape_of(first), like(call, first, y), like(call, first, first),
       like(call, first, up));
  return y;
}

std::tuple<Tensor, Tensor> gated_activation_backward(Tensor grad_y, Tensor x, MaybeTensor maybe_up, std::string name) {
  Call call("gated_activation_backward", x);
  Tensor grad_x = call.empty_like(x, dtype_of(x));
  Tensor grad_second = maybe_up ? call.empty_like(x, dtype_of(x)) : call.empty({0}, dtype_of(x));
  const auto [first, up] = gate_and_up(call, x, maybe_up);
  const auto [grad_first, grad_up] = gate_and_up(call, grad_x, maybe_up ? MaybeTensor(grad_second) : std::nullopt);
  gate_backward(call.gpu(), curve_named(call, name), shape_of(first), like(call, first, grad_first),
                like(call, first, grad_up), like(call, first, grad_y), like(call, first, first), like(call, first, up));
  return {grad_x, grad_second};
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
  Call call(launcher == add ? "add" : "mul", a);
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
  library.impl("activate_in_place", TORCH_BOX(&activate_in_place));
  library.impl("activation_backward", TORCH_BOX(&activation_backward));
  library.impl("gated_activation", TORCH_BOX(&gated_activation));
  library.impl("gated_activation_backward", TORCH_BOX(&gated_activation_backward));
  library.impl("add", TORCH_BOX(&commutative<add>));
  library.impl("mul", TORCH_BOX(&commutative<mul>));
}

}  // namespace fastops
