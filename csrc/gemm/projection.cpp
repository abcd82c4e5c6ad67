// A linear layer's forward and backward, each in one call: every call from Python costs as much as a launch.
#include "gemm/product.h"

namespace fastops::gemm {
namespace {

// Under autocast the weight is float32. Its rounded copy is multiplied, and returned for backward.
struct Weight {
  Tensor rounded;  // empty if the weight already has the input's dtype
  Matrix matrix;

  Weight(Call& call, const Tensor& weight, DType dtype)
      : rounded(dtype_of(weight) == dtype ? call.empty({0}, dtype) : call.empty_like(weight, dtype)),
        matrix(Matrix::batched(call, dtype_of(weight) == dtype ? weight : rounded)) {
    call.require(weight.dim() == 2, "a 2-D weight");
    if (dtype_of(weight) != dtype) call.copy_into(rounded, weight);
  }
};

std::tuple<Tensor, Tensor> project(Tensor x, Tensor weight, MaybeTensor bias, MaybeTensor residual, ScalarType dtype,
                                   bool allow_tf32) {
  Call call("project", x);
  const Weight w(call, weight, dtype_of(x));
  Product product(call, Matrix::flattened(call, x), w.matrix.t(), allow_tf32);
  product.set_output_dtype(dtype_of(dtype));
  product.set_bias(bias);
  if (residual) product.fuse(Fusion::residual, residual);
  Tensor y = product.new_output(0, with_last_size(x, product.p.n));
  product.run();
  return {y, w.rounded};
}

std::tuple<Tensor, Tensor, Tensor> project_activated(Tensor x, Tensor weight, MaybeTensor bias, std::string activation,
                                                     bool keep_slope, bool allow_tf32) {
  Call call("project_activated", x);
  const Weight w(call, weight, dtype_of(x));
  Product product(call, Matrix::flattened(call, x), w.matrix.t(), allow_tf32);
  product.set_bias(bias);
  product.fuse(Fusion::activate, activation);
  const Shape shape = with_last_size(x, product.p.n);
  Tensor y = product.new_output(0, shape), slope = product.new_output(1, shape, keep_slope);
  product.run();
  return {y, w.rounded, slope};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> project_gated(Tensor x, Tensor gate_weight, Tensor up_weight,
                                                                 std::string activation, bool keep_slopes,
                                                                 bool allow_tf32) {
  Call call("project_gated", x);
  call.require(shape_of(gate_weight) == shape_of(up_weight), "two weights of one shape");
  const Weight gate(call, gate_weight, dtype_of(x)), up(call, up_weight, dtype_of(x));
  Product product(call, Matrix::flattened(call, x), gate.matrix.t(), allow_tf32);
  product.fuse(Fusion::gate, activation);
  const Shape shape = with_last_size(x, product.p.n);
  Tensor y = product.new_output(0, shape), gate_slope = product.new_output(1, shape, keep_slopes),
         up_slope = product.new_output(2, shape, keep_slopes);
  product.run(up.matrix.t());
  return {y, gate.rounded, up.rounded, gate_slope, up_slope};
}

// The gradient of x, if there is a weight: times each slope, or plus the addend.
std::pair<Tensor, Tensor> input_gradient(Call& call, Matrix& grad_rows, const Tensor& grad, const MaybeTensor& weight,
                                         const MaybeTensor& slope, const MaybeTensor& second_slope,
                                         const MaybeTensor& addend, bool allow_tf32) {
  if (!weight) return {call.empty({0}, dtype_of(grad)), call.empty({0}, dtype_of(grad))};
  Product product(call, grad_rows, Matrix::batched(call, *weight), allow_tf32);
  call.require(slope ? !addend : !second_slope, "slopes or an addend, not both");
  if (addend) product.fuse(Fusion::residual, addend);
  if (slope) product.fuse(second_slope ? Fusion::chain_gate : Fusion::chain, slope, second_slope);
  const Shape shape = with_last_size(grad, product.p.n);
  std::pair results{product.new_output(0, shape), product.new_output(1, shape, second_slope.has_value())};
  product.run();
  grad_rows = product.a();
  return results;
}

// Each optional dtype asks for a parameter's gradient. The weight's needs x.
std::tuple<Tensor, Tensor, Tensor, Tensor> project_backward(Tensor grad, MaybeTensor x, MaybeTensor weight,
                                                            MaybeDType weight_dtype, MaybeDType bias_dtype,
                                                            MaybeTensor slope, MaybeTensor second_slope,
                                                            MaybeTensor addend, bool allow_tf32) {
  Call call("project_backward", grad);
  call.require(x.has_value() == weight_dtype.has_value(), "x and weight_dtype together");
  Matrix grad_rows = Matrix::flattened(call, grad);
  const auto [grad_x, second_grad_x] =
      input_gradient(call, grad_rows, grad, weight, slope, second_slope, addend, allow_tf32);

  const DType accumulator = accumulator_of(dtype_of(grad));
  Tensor grad_weight = call.optional_output(weight_dtype, {grad_rows.cols(), x ? x->size(-1) : 0}, accumulator);
  Tensor grad_bias = call.optional_output(bias_dtype, {grad_rows.cols()}, accumulator);
  const bool has_weight = grad_weight.numel() > 0;
  if (has_weight || grad_bias.numel() > 0) {
    // The bias's gradient is a by-product of the weight's. Alone, it rides on a product of one column.
    Matrix right = has_weight ? Matrix::flattened(call, *x) : grad_rows;
    if (!has_weight) right.sizes[Matrix::kCols] = 1;
    Product product(call, grad_rows.t(), right, allow_tf32);
    const Buffer out = has_weight ? call.buffer(grad_weight) : call.workspace(product.p.m, accumulator);
    product.set_output_dtype(out.dtype);
    product.p.epilogue.outputs[0] = out.data;
    product.p.row_sums = call.buffer(grad_bias);
    product.run();
  }
  return {grad_x, second_grad_x, grad_weight, grad_bias};
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("project", TORCH_BOX(&project));
  library.impl("project_activated", TORCH_BOX(&project_activated));
  library.impl("project_gated", TORCH_BOX(&project_gated));
  library.impl("project_backward", TORCH_BOX(&project_backward));
}

}  // namespace fastops::gemm
