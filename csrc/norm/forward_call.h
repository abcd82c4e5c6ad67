// From tensors to a norm's forward, for this family's kernel or another's.
#pragma once

#include "binding/call.h"
#include "norm/norm.h"

namespace fastops {

inline Casting casting_named(const Call& call, const std::string& name) {
  call.require(name == "torch" || name == "llama" || name == "gemma", "a known casting order");
  return name == "torch" ? Casting::torch : name == "llama" ? Casting::llama : Casting::gemma;
}

// Gives y, the sum, and the means and reciprocal deviations. launch(gpu, params) starts the kernel.
template <typename Launch>
std::tuple<Tensor, MaybeTensor, Tensor> run_norm_forward(Call& call, const Tensor& x, const MaybeTensor& residual,
                                                         const MaybeTensor& weight, const MaybeTensor& bias, double eps,
                                                         const std::string& casting, ScalarType out_dtype,
                                                         bool centered, Launch&& launch) {
  const auto [rows, cols] = call.as_rows(x);
  const Sizes shape = x.sizes();
  const DType dtype = dtype_of(x), accumulator = accumulator_of(dtype);
  const DType residual_dtype = residual ? dtype_of(*residual) : dtype;
  call.require_accumulates_in(dtype_of(out_dtype), accumulator);

  Tensor y = call.empty(shape, dtype_of(out_dtype));
  MaybeTensor summed = call.maybe_empty(residual.has_value(), shape, residual_dtype == dtype ? dtype : DType::f32);
  Tensor mean_rstd = call.empty({rows, 2}, accumulator);
  if (rows * cols == 0) return {y, summed, mean_rstd};
  launch(call.gpu(), {.x = call.contiguous(x, rows * cols),
                      .residual = {call.contiguous(residual, rows * cols).data, residual_dtype},
                      .weight = call.side_operand(weight, cols, accumulator),
                      .bias = call.side_operand(bias, cols, accumulator),
                      .y = call.buffer(y),
                      .summed = call.buffer(summed),
                      .mean_rstd = call.buffer(mean_rstd),
                      .rows = rows,
                      .cols = cols,
                      .eps = eps,
                      .centered = centered,
                      .casting = casting_named(call, casting)});
  return {y, summed, mean_rstd};
}

}  // namespace fastops
