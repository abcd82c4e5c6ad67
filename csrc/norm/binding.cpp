#include "binding/call.h"
#include "norm/norm.h"

namespace fastops {
namespace {

Casting casting_named(const Call& call, const std::string& name) {
  call.require(name == "torch" || name == "llama" || name == "gemma", "a known casting order");
  return name == "torch" ? Casting::torch : name == "llama" ? Casting::llama : Casting::gemma;
}

std::tuple<Tensor, Tensor, Tensor> normalize(Tensor x, MaybeTensor residual, MaybeTensor weight, MaybeTensor bias,
                                             double eps, bool centered, std::string casting, ScalarType out_dtype) {
  Call call("normalize", x);
  const auto [rows, cols] = call.as_rows(x);
  const DType dtype = dtype_of(x), accumulator = accumulator_of(dtype);
  const DType residual_dtype = residual ? dtype_of(*residual) : dtype;
  call.require_accumulates_in(dtype_of(out_dtype), accumulator);

  Tensor y = call.empty(shape_of(x), dtype_of(out_dtype));
  Tensor summed = call.empty_if(residual.has_value(), shape_of(x), residual_dtype == dtype ? dtype : DType::f32);
  Tensor statistics = call.empty({rows, 2}, accumulator);
  if (x.numel() == 0) return {y, summed, statistics};
  norm_forward(call.gpu(), {.x = call.contiguous(x, rows * cols),
                            .residual = {call.contiguous(residual, rows * cols).data, residual_dtype},
                            .weight = call.side_operand(weight, cols, accumulator),
                            .bias = call.side_operand(bias, cols, accumulator),
                            .y = call.buffer(y),
                            .summed = call.buffer(summed),
                            .statistics = call.buffer(statistics),
                            .rows = rows,
                            .cols = cols,
                            .eps = eps,
                            .centered = centered,
                            .casting = casting_named(call, casting)});
  return {y, summed, statistics};
}

// Each optional dtype asks for one more result.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> normalize_backward(Tensor grad_y, MaybeTensor grad_summed, Tensor h,
                                                                      Tensor statistics, MaybeTensor weight,
                                                                      bool centered, std::string casting,
                                                                      bool needs_input, MaybeDType copy_dtype,
                                                                      MaybeDType weight_dtype, MaybeDType bias_dtype,
                                                                      MaybeTensor bias, MaybeDType y_dtype) {
  Call call("normalize_backward", h);
  const auto [rows, cols] = call.as_rows(h);
  const DType accumulator = accumulator_of(dtype_of(h));
  Tensor grad_h = call.empty_if(needs_input, shape_of(h), dtype_of(h));
  Tensor grad_h_copy = call.optional_output(copy_dtype, shape_of(h), accumulator);
  Tensor grad_weight = call.optional_output(weight_dtype, {cols}, accumulator);
  Tensor grad_bias = call.optional_output(bias_dtype, {cols}, accumulator);
  Tensor y = call.optional_output(y_dtype, shape_of(h), accumulator);
  if (cols == 0) return {grad_h, grad_h_copy, grad_weight, grad_bias, y};

  NormBackwardParams p{.grad_y = call.contiguous(grad_y, rows * cols),
                       .h = call.contiguous(h, rows * cols),
                       .grad_summed = call.contiguous(grad_summed, rows * cols, dtype_of(h)),
                       .statistics = call.contiguous(statistics, 2 * rows, accumulator),
                       .weight = call.side_operand(weight, cols, accumulator),
                       .bias = call.side_operand(bias, cols, accumulator),
                       .y = call.buffer(y),
                       .grad_h = call.buffer(grad_h),
                       .grad_h_copy = call.buffer(grad_h_copy),
                       .grad_weight = call.buffer(grad_weight),
                       .grad_bias = call.buffer(grad_bias),
                       .rows = rows,
                       .cols = cols,
                       .centered = centered,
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
  library.impl("normalize", TORCH_BOX(&normalize));
  library.impl("normalize_backward", TORCH_BOX(&normalize_backward));
}

}  // namespace fastops
