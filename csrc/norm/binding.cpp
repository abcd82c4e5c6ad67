#include "norm/forward_call.h"

namespace fastops {
namespace {

template <bool kCentered>
std::tuple<Tensor, MaybeTensor, Tensor> forward(Tensor x, MaybeTensor residual, MaybeTensor weight, MaybeTensor bias,
                                                double eps, std::string casting, ScalarType out_dtype) {
  Call call(kCentered ? "layer_norm_forward" : "rms_norm_forward", x);
  return run_norm_forward(call, x, residual, weight, bias, eps, casting, out_dtype, kCentered, norm_forward);
}

// Each optional dtype asks for one more result.
template <bool kCentered>
std::tuple<MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor> backward(
    Tensor grad_y, MaybeTensor grad_summed, Tensor h, Tensor mean_rstd, MaybeTensor weight, MaybeTensor bias,
    std::string casting, bool needs_input, MaybeDType copy_dtype, MaybeDType weight_dtype, MaybeDType bias_dtype,
    MaybeDType y_dtype) {
  Call call(kCentered ? "layer_norm_backward" : "rms_norm_backward", h);
  const auto [rows, cols] = call.as_rows(h);
  const Sizes shape = h.sizes();
  const DType dtype = dtype_of(h), accumulator = accumulator_of(dtype);
  MaybeTensor grad_h = call.maybe_empty(needs_input, shape, dtype);
  MaybeTensor grad_h_copy = call.maybe_output(copy_dtype, shape, accumulator);
  MaybeTensor grad_weight = call.maybe_output(weight_dtype, {cols}, accumulator);
  MaybeTensor grad_bias = call.maybe_output(bias_dtype, {cols}, accumulator);
  MaybeTensor y = call.maybe_output(y_dtype, shape, accumulator);
  if (cols == 0) return {grad_h, grad_h_copy, grad_weight, grad_bias, y};

  NormBackwardParams p{.grad_y = call.contiguous(grad_y, rows * cols),
                       .h = call.contiguous(h, rows * cols),
                       .grad_summed = call.contiguous(grad_summed, rows * cols, dtype),
                       .mean_rstd = call.contiguous(mean_rstd, 2 * rows, accumulator),
                       .weight = call.side_operand(weight, cols, accumulator),
                       .bias = call.side_operand(bias, cols, accumulator),
                       .y = call.buffer(y),
                       .grad_h = call.buffer(grad_h),
                       .grad_h_copy = call.buffer(grad_h_copy),
                       .grad_weight = call.buffer(grad_weight),
                       .grad_bias = call.buffer(grad_bias),
                       .rows = rows,
                       .cols = cols,
                       .centered = kCentered,
                       .casting = casting_named(call, casting)};
  const int64_t partial_size = norm_partial_rows(call.gpu(), p) * cols;
  const Buffer partial = call.workspace((bool(weight_dtype) + bool(bias_dtype)) * partial_size, accumulator);
  if (weight_dtype) p.partial_weight = partial;
  if (bias_dtype)
    p.partial_bias = {partial.as<char>() + (weight_dtype ? partial_size * size_of(accumulator) : 0), accumulator};
  norm_backward(call.gpu(), p);
  return {grad_h, grad_h_copy, grad_weight, grad_bias, y};
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("layer_norm_forward", TORCH_BOX(&forward<true>));
  library.impl("rms_norm_forward", TORCH_BOX(&forward<false>));
  library.impl("layer_norm_backward", TORCH_BOX(&backward<true>));
  library.impl("rms_norm_backward", TORCH_BOX(&backward<false>));
}

}  // namespace fastops
