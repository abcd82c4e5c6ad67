#include "binding/call.h"
#include "norm/norm.h"

namespace fastops {
namespace {

Casting casting_named(const Call& call, const std::string& name) {
  call.require(name == "torch" || name == "llama" || name == "gemma", "a known casting order");
  return name == "torch" ? Casting::torch : name == "llama" ? Casting::llama : Casting::gemma;
}

template <bool kCentered>
std::tuple<Tensor, MaybeTensor, Tensor> forward(Tensor x, MaybeTensor residual, MaybeTensor weight, MaybeTensor bias,
                                                double eps, std::string casting, ScalarType out_dtype) {
  Call call(kCentered ? "layer_norm_forward" : "rms_norm_forward", x);
  const auto [rows, cols] = call.as_rows(x);
  const Sizes shape = x.sizes();
  const DType dtype = dtype_of(x), accumulator = accumulator_of(dtype);
  const DType residual_dtype = residual ? dtype_of(*residual) : dtype;
  call.require_accumulates_in(dtype_of(out_dtype), accumulator);

  Tensor y = call.empty(shape, dtype_of(out_dtype));
  MaybeTensor summed = call.maybe_empty(residual.has_value(), shape, residual_dtype == dtype ? dtype : DType::f32);
  Tensor mean_rstd = call.empty({rows, 2}, accumulator);
  if (rows * cols == 0) return {y, summed, mean_rstd};
  norm_forward(call.gpu(), {.x = call.contiguous(x, rows * cols),
                            .residual = {call.contiguous(residual, rows * cols).data, residual_dtype},
                            .weight = call.side_operand(weight, cols, accumulator),
                            .bias = call.side_operand(bias, cols, accumulator),
                            .y = call.buffer(y),
                            .summed = call.buffer(summed),
                            .mean_rstd = call.buffer(mean_rstd),
                            .rows = rows,
                            .cols = cols,
                            .eps = eps,
                            .centered = kCentered,
                            .casting = casting_named(call, casting)});
  return {y, summed, mean_rstd};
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
