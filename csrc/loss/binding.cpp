#include "binding/call.h"
#include "loss/loss.h"

namespace fastops {
namespace {

Labels labels_of(Call& call, const Tensor& target, const MaybeTensor& weight, int64_t rows, int64_t classes,
                 int64_t ignore_index, DType accumulator) {
  return {call.indices(target, rows), call.side_operand(weight, classes, accumulator), rows, classes, ignore_index};
}

bool has_contiguous_rows(const Tensor& matrix) { return matrix.stride(1) == 1 || matrix.size(1) <= 1; }

// Writes `losses` and `grad`, where given. `grad` may be the logits themselves.
void cross_entropy_into(MaybeTensor losses, MaybeTensor grad, Tensor logits, Tensor target, MaybeTensor weight,
                        int64_t ignore_index, double smoothing, double softcap, double z_loss, MaybeTensor row_scale,
                        MaybeTensor shared_scale, double constant_scale) {
  Call call("cross_entropy_into", logits);
  call.require(logits.dim() == 2, "2-D logits");
  const int64_t rows = logits.size(0), classes = logits.size(1);
  const DType accumulator = accumulator_of(dtype_of(logits));
  call.require(!grad || (shape_of(*grad) == shape_of(logits) && dtype_of(*grad) == dtype_of(logits) &&
                         has_contiguous_rows(*grad)),
               "a gradient like the logits, with contiguous rows");
  call.require(!losses || losses->is_contiguous(), "contiguous losses");

  const bool in_place = has_contiguous_rows(logits);
  const int64_t row_scales = row_scale && row_scale->numel() == 1 ? 1 : rows;
  cross_entropy(call.gpu(), {.labels = labels_of(call, target, weight, rows, classes, ignore_index, accumulator),
                             .logits = in_place ? call.buffer(logits) : call.contiguous(logits, logits.numel()),
                             .logits_stride = in_place ? logits.stride(0) : classes,
                             .smoothing = smoothing,
                             .softcap = softcap,
                             .z_loss = z_loss,
                             .losses = call.contiguous(losses, rows, accumulator),
                             .grad = grad ? call.buffer(*grad) : Buffer{},
                             .grad_stride = grad ? grad->stride(0) : 0,
                             .row_scale = call.side_operand(row_scale, row_scales, accumulator),
                             .shared_scale = call.side_operand(shared_scale, 1, accumulator),
                             .row_scale_stride = row_scales == 1 ? 0 : 1,
                             .constant_scale = constant_scale});
}

std::tuple<Tensor, Tensor> reduce(Tensor losses, Tensor target, MaybeTensor weight, int64_t ignore_index, bool mean,
                                  ScalarType dtype) {
  Call call("reduce_losses", losses);
  const DType accumulator = accumulator_of(dtype_of(losses));
  const int64_t rows = losses.numel(), classes = weight ? weight->numel() : 0;
  Tensor loss = call.optional_output(dtype, {}, accumulator), factor = call.empty({}, accumulator);
  reduce_losses(call.gpu(), {labels_of(call, target, weight, rows, classes, ignore_index, accumulator),
                             call.contiguous(losses, rows, accumulator), call.buffer(loss), call.buffer(factor), mean});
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
  library.impl("reduce_losses", TORCH_BOX(&reduce));
  library.impl("rescale", TORCH_BOX(&rescaled));
}

}  // namespace fastops
