#include "binding/call.h"
#include "binding/upstream.h"
#include "loss/loss.h"

namespace fastops {
namespace {

Labels labels_of(Call& call, const Tensor& target, const MaybeTensor& weight, int64_t rows, int64_t classes,
                 int64_t ignore_index, DType accumulator) {
  return {call.indices(target, rows), call.side_operand(weight, classes, accumulator), rows, classes, ignore_index};
}

bool has_contiguous_rows(const Tensor& matrix) { return matrix.stride(1) == 1 || matrix.size(1) <= 1; }

// Writes `losses` and `grad`, where given.
void cross_entropy_into(MaybeTensor losses, MaybeTensor grad, Tensor logits, Tensor target, MaybeTensor weight,
                        int64_t ignore_index, double smoothing, double softcap, double z_loss, MaybeTensor row_scale,
                        MaybeTensor shared_scale) {
  Call call("cross_entropy_into", logits);
  call.require(logits.dim() == 2, "2-D logits");
  const int64_t rows = logits.size(0), classes = logits.size(1);
  const DType accumulator = accumulator_of(dtype_of(logits));
  call.require(!grad || (shape_of(*grad) == shape_of(logits) && dtype_of(*grad) == dtype_of(logits) &&
                         has_contiguous_rows(*grad)),
               "a gradient like the logits, with contiguous rows");
  call.require(!losses || losses->is_contiguous(), "contiguous losses");

  const bool is_addressable = has_contiguous_rows(logits);
  cross_entropy(call.gpu(), {.labels = labels_of(call, target, weight, rows, classes, ignore_index, accumulator),
                             .logits = is_addressable ? call.buffer(logits) : call.contiguous(logits, logits.numel()),
                             .logits_stride = is_addressable ? logits.stride(0) : classes,
                             .smoothing = smoothing,
                             .softcap = softcap,
                             .z_loss = z_loss,
                             .losses = call.contiguous(losses, rows, accumulator),
                             .grad = grad ? call.buffer(*grad) : Buffer{},
                             .grad_stride = grad ? grad->stride(0) : 0,
                             .scale = upstream_of(call, row_scale, shared_scale, rows, accumulator)});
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

Tensor picked_losses(Tensor x, Tensor target, MaybeTensor weight, int64_t ignore_index) {
  Call call("picked_losses", x);
  NllParams p = picks(call, x, target, weight, ignore_index);
  Tensor losses = call.empty({p.labels.rows}, accumulator_of(p.x.dtype));
  p.losses = call.buffer(losses);
  nll(call.gpu(), p);
  return losses;
}

Tensor picked_losses_backward(Tensor grad, MaybeTensor factor, Tensor target, MaybeTensor weight, int64_t ignore_index,
                              int64_t classes, ScalarType dtype) {
  Call call("picked_losses_backward", grad);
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
  Tensor loss = call.optional_output(dtype, {}, accumulator), factor = call.empty({}, accumulator);
  LossSums* of_block = call.workspace(2 * max_total_blocks(call.gpu()), DType::f64).as<LossSums>();
  reduce_losses(call.gpu(), labels_of(call, target, weight, rows, classes, ignore_index, accumulator),
                call.contiguous(losses, rows, accumulator),
                {of_block, mean ? Total::kByWeights : 1, call.buffer(loss), call.buffer(factor)});
  return {loss, factor};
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
  library.impl("cross_entropy_into", TORCH_BOX(&cross_entropy_into));
  library.impl("soft_label_losses", TORCH_BOX(&soft_label_losses));
  library.impl("soft_label_losses_backward", TORCH_BOX(&soft_label_losses_backward));
  library.impl("picked_losses", TORCH_BOX(&picked_losses));
  library.impl("picked_losses_backward", TORCH_BOX(&picked_losses_backward));
  library.impl("reduce_losses", TORCH_BOX(&reduce));
  library.impl("rescale", TORCH_BOX(&rescaled));
}

}  // namespace fastops
