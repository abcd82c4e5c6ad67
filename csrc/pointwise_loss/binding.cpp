#include "binding/call.h"
#include "pointwise_loss/pointwise_loss.h"

namespace fastops {
namespace {

Strided operand(const Call& call, const MaybeTensor& tensor, const Tensor& input) {
  if (!tensor) return {};
  call.require_accumulates_in(dtype_of(*tensor), accumulator_of(dtype_of(input)));
  return call.broadcast(*tensor, shape_of(input));
}

PointwiseLoss loss_of(const Call& call, const Tensor& input, const Tensor& target, const MaybeTensor& weight,
                      const MaybeTensor& positive_weight, const std::string& distance, double beta) {
  call.require(distance == "squared" || distance == "smooth_l1" || distance == "logistic", "a known distance");
  return {.distance = distance == "squared"    ? Distance::squared
                      : distance == "logistic" ? Distance::logistic
                                               : Distance::smooth_l1,
          .beta = beta,
          .shape = shape_of(input),
          .input = operand(call, input, input),
          .target = operand(call, target, input),
          .weight = operand(call, weight, input),
          .positive_weight = operand(call, positive_weight, input)};
}

std::tuple<Tensor, Tensor> pointwise_loss(Tensor input, Tensor target, MaybeTensor weight, MaybeTensor positive_weight,
                                          std::string distance, double beta, std::string reduction, ScalarType dtype) {
  Call call("pointwise_loss", input);
  const PointwiseLoss p = loss_of(call, input, target, weight, positive_weight, distance, beta);
  const DType accumulator = accumulator_of(dtype_of(input));
  if (reduction == "none") {
    Tensor losses = call.empty_like(input, dtype_of(dtype));
    pointwise_losses(call.gpu(), p, operand(call, losses, input));
    return {losses, call.empty({0}, accumulator)};
  }
  call.require(reduction == "sum" || reduction == "mean" || reduction == "weighted_mean", "a known reduction");
  const double divisor = reduction == "sum" ? 1 : reduction == "mean" ? input.numel() : Total::kByWeights;
  Tensor loss = call.optional_output(dtype, {}, accumulator), factor = call.empty({}, accumulator);
  LossSums* of_block = call.workspace(2 * max_total_blocks(call.gpu()), DType::f64).as<LossSums>();
  pointwise_total(call.gpu(), p, {of_block, divisor, call.buffer(loss), call.buffer(factor)});
  return {loss, factor};
}

// Each optional dtype asks for a gradient, in the shape of the input.
std::tuple<Tensor, Tensor> pointwise_loss_backward(Tensor grad, MaybeTensor factor, Tensor input, Tensor target,
                                                   MaybeTensor weight, MaybeTensor positive_weight,
                                                   std::string distance, double beta, MaybeDType input_dtype,
                                                   MaybeDType target_dtype) {
  Call call("pointwise_loss_backward", input);
  const auto gradient = [&](MaybeDType dtype) {
    return dtype ? call.empty_like(input, dtype_of(*dtype)) : call.empty({0}, DType::f32);
  };
  Tensor grad_input = gradient(input_dtype), grad_target = gradient(target_dtype);
  pointwise_backward(call.gpu(), loss_of(call, input, target, weight, positive_weight, distance, beta),
                     operand(call, grad, input), call.side_operand(factor, 1, accumulator_of(dtype_of(input))),
                     input_dtype ? operand(call, grad_input, input) : Strided{},
                     target_dtype ? operand(call, grad_target, input) : Strided{});
  return {grad_input, grad_target};
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("pointwise_loss", TORCH_BOX(&pointwise_loss));
  library.impl("pointwise_loss_backward", TORCH_BOX(&pointwise_loss_backward));
}

}  // namespace fastops
