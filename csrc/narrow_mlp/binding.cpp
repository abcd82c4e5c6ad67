#include "binding/call.h"
#include "narrow_mlp/narrow_mlp.h"

namespace fastops::narrow_mlp {
namespace {

// Each weight opens a layer, and is followed by its bias if it has one.
Network network_of(Call& call, const Tensor& x, const std::vector<Tensor>& parameters, const std::string& activation) {
  Network network{.activation = activation_named(activation)};
  int64_t width = call.as_rows(x).second, count = 0;
  for (const Tensor& parameter : parameters) {
    const Buffer values = call.side_operand(parameter, parameter.numel(), accumulator_of(dtype_of(x)));
    if (parameter.dim() == 2) {
      call.require(network.depth < kMaxLayers && parameter.size(1) == width, "at most 8 layers, which fit together");
      call.require(parameter.numel() > 0 && larger(width, parameter.size(0)) <= kMaxWidth, "widths from 1 to 128");
      network.layers[network.depth++] = {
          .weight = values, .inputs = int(width), .outputs = int(parameter.size(0)), .first_parameter = int(count)};
      width = parameter.size(0);
    } else {
      call.require(network.depth > 0 && !network.layers[network.depth - 1].bias && parameter.numel() == width,
                   "a bias that fits the weight before it");
      network.layers[network.depth - 1].bias = values;
    }
    count += parameter.numel();
  }
  call.require(network.depth > 0, "at least one layer");
  return network;
}

Params params_of(Call& call, const Tensor& x, const std::vector<Tensor>& parameters, const std::string& activation) {
  const Network network = network_of(call, x, parameters, activation);
  const int64_t rows = call.as_rows(x).first;
  const Plan plan = plan_for(call.gpu(), network, dtype_of(x), rows);
  return {.network = network,
          .plan = plan,
          .rows = rows,
          .x = call.contiguous(x, x.numel()),
          .packed = call.workspace(network.depth * plan.packed_per_layer(), dtype_of(x))};
}

Tensor narrow_mlp_forward(Tensor x, std::vector<Tensor> parameters, std::string activation) {
  Call call("narrow_mlp_forward", x);
  Params p = params_of(call, x, parameters, activation);
  Shape shape = shape_of(x);
  shape.back() = p.network.layers[p.network.depth - 1].outputs;
  Tensor y = call.empty(shape, dtype_of(x));
  p.y = call.buffer(y);
  forward(call.gpu(), p);
  return y;
}

std::tuple<Tensor, Tensor> narrow_mlp_backward(Tensor grad, Tensor x, std::vector<Tensor> parameters,
                                               std::string activation, bool wants_x, bool wants_parameters) {
  Call call("narrow_mlp_backward", x);
  Params p = params_of(call, x, parameters, activation);
  int64_t count = 0;
  for (const Tensor& parameter : parameters) count += parameter.numel();
  const DType dtype = dtype_of(x);
  Tensor grad_x = call.empty_if(wants_x, shape_of(x), dtype);
  Tensor grad_parameters = call.empty_if(wants_parameters, {count}, dtype_of(parameters[0]));
  p.y = call.contiguous(grad, p.rows * p.network.layers[p.network.depth - 1].outputs, dtype);
  p.grad_x = call.buffer(grad_x);
  p.grad_parameters = call.buffer(grad_parameters);
  if (wants_parameters)
    p.sums = call.workspace(p.plan.blocks * p.network.depth * p.plan.sums_per_layer(), accumulator_of(dtype));
  p.stash = call.workspace(p.plan.stash_elements, dtype);
  backward(call.gpu(), p);
  return {grad_x, grad_parameters};
}

std::tuple<Tensor, Tensor> narrow_mlp_backward_to_hidden(MaybeTensor grad_x, Tensor grad, Tensor x,
                                                         std::vector<Tensor> parameters, std::string activation) {
  Call call("narrow_mlp_backward_to_hidden", x);
  Params p = params_of(call, x, parameters, activation);
  const DType dtype = dtype_of(x);
  call.require(p.plan.on_tensor_cores && p.plan.width == kMaxWidth && p.network.depth > 1,
               "a half type, tensor cores, a hidden layer, and a width over 64");
  call.require(!grad_x || grad_x->is_contiguous(), "a contiguous gradient for the input");
  p.y = call.contiguous(grad, p.rows * p.network.layers[p.network.depth - 1].outputs, dtype);
  p.grad_x = call.contiguous(grad_x, x.numel(), dtype);
  const Shape shape{p.network.depth - 1, round_up(p.rows, kBlockRows), kMaxWidth};
  Tensor hidden = call.empty(shape, dtype), grad_hidden = call.empty(shape, dtype);
  backward_to_hidden(call.gpu(), p, call.buffer(hidden), call.buffer(grad_hidden));
  return {hidden, grad_hidden};
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("narrow_mlp_forward", TORCH_BOX(&narrow_mlp_forward));
  library.impl("narrow_mlp_backward", TORCH_BOX(&narrow_mlp_backward));
  library.impl("narrow_mlp_backward_to_hidden", TORCH_BOX(&narrow_mlp_backward_to_hidden));
}

}  // namespace fastops::narrow_mlp
