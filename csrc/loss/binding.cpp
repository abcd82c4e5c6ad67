#include "binding/call.h"
#include "binding/upstream.h"
#include "loss/loss.h"

namespace fastops {
namespace {

Labels labels_of(Call& call, const Tensor& target, const MaybeTensor& weight, int64_t rows, int64_t classes,
                 int64_t ignore_index, DType accumulator) {
  return {call.indices(target, rows), call.side_operand(weight, classes, accumulator), rows, classes, ignore_index};
}

std::tuple<Tensor, Tensor> total_of(Call& call, const Labels& labels, Buffer losses, bool mean, ScalarType dtype) {
  Tensor loss = call.optional_output(dtype, {}, losses.dtype), factor = call.empty({}, losses.dtype);
  LossSums* of_block = call.workspace(2 * max_total_blocks(call.gpu()), DType::f64).as<LossSums>();
  reduce_losses(call.gpu(), labels, losses,
                {of_block, mean ? Total::kByWeights : 1, call.buffer(loss), call.buffer(factor)});
  return {loss, factor};
}

CrossEntropyParams hard_labels(Call& call, const Tensor& logits, const Tensor& target, const MaybeTensor& weight,
                               int64_t ignore_index, double smoothing, double softcap, double z_loss) {
  call.require(logits.dim() == 2, "2-D logits");
  const auto [rows, classes] = call.as_rows(logits);
  const bool has_contiguous_rows = logits.stride(1) == 1 || classes <= 1;
  return {.labels = labels_of(call, target, weight, rows, classes, ignore_index, accumulator_of(dtype_of(logits))),
          .logits = has_contiguous_rows ? call.buffer(logits) : call.contiguous(logits, logits.numel()),
          .logits_stride = has_contiguous_rows ? logits.stride(0) : classes,
          .smoothing = smoothing,
          .softcap = softcap,
          .z_loss = z_loss};
}

std::tuple<Tensor, Tensor> cross_entropy_forward(Tensor logits, Tensor target, MaybeTensor weight,
                                                 std::string reduction, ScalarType dtype, int64_t ignore_index,
                                                 double smoothing, double softcap, double z_loss) {
  Call call("cross_entropy", logits);
  CrossEntropyParams p = hard_labels(call, logits, target, weight, ignore_index, smoothing, softcap, z_loss);
  const DType accumulator = accumulator_of(p.logits.dtype);
  const Tensor losses = call.empty({p.labels.rows}, accumulator);
  p.losses = call.buffer(losses);
  cross_entropy(call.gpu(), p);
  if (reduction != "none") return total_of(call, p.labels, p.losses, reduction == "mean", dtype);
  const Tensor result = dtype_of(dtype) == accumulator ? losses : call.empty({p.labels.rows}, dtype_of(dtype));
  if (result.get() != losses.get()) Call::copy_into(result, losses);
  return {result, call.empty({0}, accumulator)};
}

Tensor cross_entropy_backward(Tensor grad, MaybeTensor factor, Tensor logits, Tensor target, MaybeTensor weight,
                              int64_t ignore_index, double smoothing, double softcap, double z_loss) {
  Call call("cross_entropy_backward", logits);
  CrossEntropyParams p = hard_labels(call, logits, target, weight, ignore_index, smoothing, softcap, z_loss);
  Tensor grad_logits = call.empty(logits.sizes(), p.logits.dtype);
  p.grad = call.buffer(grad_logits);
  p.scale = upstream_of(call, grad, factor, p.labels.rows, accumulator_of(p.logits.dtype));
  cross_entropy(call.gpu(), p);
  return grad_logits;
}

SoftLabelParams soft_labels(Call& call, const Tensor& logits, const Tensor& target, const MaybeTensor& weight,
                            double smoothing, double softcap, double z_loss) {
  call.require(logits.dim() == 2, "2-D logits");
  const DType accumulator = accumulator_of(dtype_of(logits));
  return {.logits = call.contiguous(logits, logits.numel()),
          .target = call.side_operand(target, logits.numel(), accumulator),
          .class_weight = call.side_operand(weight, logits.size(1), accumulator),
          .rows = logits.size(0),
          .classes = logits.size(1),
          .smoothing = smoothing,
          .softcap = softcap,
          .z_loss = z_loss};
}

Tensor soft_label_losses(Tensor logits, Tensor target, MaybeTensor weight, double smoothing, double softcap,
                         double z_loss) {
  Call call("soft_label_losses", logits);
  SoftLabelParams p = soft_labels(call, logits, target, weight, smoothing, softcap, z_loss);
  Tensor losses = call.empty({p.rows}, accumulator_of(p.logits.dtype));
  p.losses = call.buffer(losses);
  soft_cross_entropy(call.gpu(), p);
  return losses;
}

std::tuple<Tensor, Tensor> soft_label_losses_backward(Tensor grad_losses, Tensor logits, Tensor target,
                                                      MaybeTensor weight, double smoothing, double softcap,
                                                      double z_loss, bool needs_logits, bool needs_target) {
  Call call("soft_label_losses_backward", logits);
  SoftLabelParams p = soft_labels(call, logits, target, weight, smoothing, softcap, z_loss);
  Tensor grad = call.empty_if(needs_logits, shape_of(logits), dtype_of(logits));
  Tensor grad_target = call.empty_if(needs_target, shape_of(logits), dtype_of(target));
  p.grad = call.buffer(grad), p.grad_target = call.buffer(grad_target);
  p.scale = upstream_of(call, grad_losses, std::nullopt, p.rows, accumulator_of(p.logits.dtype));
  soft_cross_entropy(call.gpu(), p);
  return {grad, grad_target};
}

NllParams picks(Call& call, const Tensor& x, const Tensor& target, const MaybeTensor& weight, int64_t ignore_index) {
  call.require(x.dim() == 3 && dtype_of(x) <= DType::f64, "floats of shape [batch, classes, inner]");
  const DType accumulator = accumulator_of(dtype_of(x));
  return {.labels = labels_of(call, target, weight, x.size(0) * x.size(2), x.size(1), ignore_index, accumulator),
          .x = call.buffer(x),
          .strides = {x.stride(0), x.stride(1), x.stride(2)},
          .inner = x.size(2)};
}

Tensor nll_loss_forward(Tensor x, Tensor target, MaybeTensor weight, int64_t ignore_index) {
  Call call("nll_loss_forward", x);
  NllParams p = picks(call, x, target, weight, ignore_index);
  Tensor losses = call.empty({p.labels.rows}, accumulator_of(p.x.dtype));
  p.losses = call.buffer(losses);
  nll(call.gpu(), p);
  return losses;
}

Tensor nll_loss_backward(Tensor grad, MaybeTensor factor, Tensor target, MaybeTensor weight, int64_t ignore_index,
                         int64_t classes, ScalarType dtype) {
  Call call("nll_loss_backward", grad);
  call.require(target.dim() == 2, "a target of shape [batch, inner]");
  Tensor grad_x = call.empty({target.size(0), classes, target.size(1)}, dtype_of(dtype));
  NllParams p = picks(call, grad_x, target, weight, ignore_index);
  p.scale = upstream_of(call, grad, factor, p.labels.rows, accumulator_of(p.x.dtype));
  nll(call.gpu(), p);
  return grad_x;
}

std::tuple<Tensor, Tensor> reduce(Tensor losses, Tensor target, MaybeTensor weight, int64_t ignore_index, bool mean,
                                  ScalarType dtype) {
  Call call("reduce_losses", losses);
  const DType accumulator = accumulator_of(dtype_of(losses));
  const int64_t rows = losses.numel(), classes = weight ? weight->numel() : 0;
  return total_of(call, labels_of(call, target, weight, rows, classes, ignore_index, accumulator),
                  call.contiguous(losses, rows, accumulator), mean, dtype);
}

Tensor rescaled(Tensor x, Tensor first, Tensor second, double constant, ScalarType dtype) {
  Call call("rescale", x);
  const Shape shape = shape_of(x);
  Tensor out = call.optional_output(dtype, shape, dtype_of(x));
  rescale(call.gpu(), shape, call.broadcast(out, shape), call.broadcast(x, shape),
          call.side_operand(first, 1, dtype_of(x)), call.side_operand(second, 1, dtype_of(x)), constant);
  return out;
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("cross_entropy", TORCH_BOX(&cross_entropy_forward));
  library.impl("cross_entropy_backward", TORCH_BOX(&cross_entropy_backward));
  library.impl("soft_label_losses", TORCH_BOX(&soft_label_losses));
  library.impl("soft_label_losses_backward", TORCH_BOX(&soft_label_losses_backward));
  library.impl("nll_loss_forward", TORCH_BOX(&nll_loss_forward));
  library.impl("nll_loss_backward", TORCH_BOX(&nll_loss_backward));
  library.impl("reduce_losses", TORCH_BOX(&reduce));
  library.impl("rescale", TORCH_BOX(&rescaled));
}

}  // namespace fastops
