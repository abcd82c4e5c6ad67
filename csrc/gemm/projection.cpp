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

// The gradients of a layer's parameters, each asked for by its dtype. The weight's needs x.
struct ParameterGradients {
  Tensor weight, bias;
  std::optional<Product> product;  // with its operands set, if there is anything to compute

  ParameterGradients(Call& call, const Matrix& grad, const MaybeTensor& x, MaybeDType weight_dtype,
                     MaybeDType bias_dtype, bool allow_tf32)
      : weight(call.optional_output(weight_dtype, {grad.cols(), x ? x->size(-1) : 0},
                                    accumulator_of(dtype_of(grad.tensor)))),
        bias(call.optional_output(bias_dtype, {grad.cols()}, accumulator_of(dtype_of(grad.tensor)))) {
    call.require(x.has_value() == weight_dtype.has_value(), "x and weight_dtype together");
    const bool has_weight = weight.numel() > 0;
    if (!has_weight && bias.numel() == 0) return;
    // The bias's gradient is a by-product of the weight's. Alone, it rides on a product of one column.
    Matrix right = has_weight ? Matrix::flattened(call, *x) : grad;
    if (!has_weight) right.sizes[Matrix::kCols] = 1;
    Problem& p = product.emplace(call, grad.t(), right, allow_tf32).p;
    const Buffer out = has_weight ? call.buffer(weight) : call.workspace(p.m, accumulator_of(p.dtype));
    product->set_output_dtype(out.dtype);
    p.epilogue.outputs[0] = out.data;
    p.row_sums = call.buffer(bias);
    product->set_operands();
  }
};

// For two products that do not depend on each other, and whose operands are set. Either may be absent.
void run_both(const Gpu& gpu, std::optional<Product>& first, std::optional<Product>& second) {
  if (first && second) {
    auto [first_plan, second_plan] = make_plans(gpu, first->p, first->path(), second->p, second->path());
    second_plan.is_independent = true;
    first->multiply(first_plan), second->multiply(second_plan);
    first->finish(), second->finish();
  } else if (std::optional<Product>& only = first ? first : second) {
    only->multiply(only->plan());
    only->finish();
  }
}

// The gradient of x needs the weight, and is multiplied by each slope, or added to the addend.
std::tuple<Tensor, Tensor, Tensor, Tensor> project_backward(Tensor grad, MaybeTensor x, MaybeTensor weight,
                                                            MaybeDType weight_dtype, MaybeDType bias_dtype,
                                                            MaybeTensor slope, MaybeTensor second_slope,
                                                            MaybeTensor addend, bool allow_tf32) {
  Call call("project_backward", grad);
  call.require(!weight || weight->dim() == 2, "a 2-D weight");
  call.require(slope ? !addend : !second_slope, "slopes or an addend, not both");
  Matrix grad_rows = Matrix::flattened(call, grad);
  const Shape shape = with_last_size(grad, weight ? weight->size(-1) : 0);
  Tensor grad_x = call.empty_if(weight.has_value(), shape, dtype_of(grad));
  Tensor second_grad_x = call.empty_if(weight && second_slope, shape, dtype_of(grad));
  std::optional<Product> of_x;
  if (grad_x.numel() > 0) {
    of_x.emplace(call, grad_rows, Matrix::batched(call, *weight), allow_tf32);
    if (addend) of_x->fuse(Fusion::residual, addend);
    if (slope) of_x->fuse(second_slope ? Fusion::chain_gate : Fusion::chain, slope, second_slope);
    of_x->p.epilogue.outputs[0] = call.buffer(grad_x).data;
    of_x->p.epilogue.outputs[1] = call.buffer(second_grad_x).data;
    of_x->set_operands();
    grad_rows = of_x->a();
  }
  ParameterGradients of_parameters(call, grad_rows, x, weight_dtype, bias_dtype, allow_tf32);
  run_both(call.gpu(), of_x, of_parameters.product);
  return {grad_x, second_grad_x, of_parameters.weight, of_parameters.bias};
}

// Of two layers at once. A weight has few tiles, and two fill the GPU better than one.
std::tuple<Tensor, Tensor, Tensor, Tensor> parameter_gradients(Tensor grad, Tensor x, Tensor other_grad, Tensor other_x,
                                                               ScalarType weight_dtype, MaybeDType bias_dtype,
                                                               bool allow_tf32) {
  Call call("parameter_gradients", grad);
  ParameterGradients one(call, Matrix::flattened(call, grad), x, weight_dtype, bias_dtype, allow_tf32);
  ParameterGradients other(call, Matrix::flattened(call, other_grad), other_x, weight_dtype, bias_dtype, allow_tf32);
  run_both(call.gpu(), one.product, other.product);
  return {one.weight, one.bias, other.weight, other.bias};
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("project", TORCH_BOX(&project));
  library.impl("project_activated", TORCH_BOX(&project_activated));
  library.impl("project_gated", TORCH_BOX(&project_gated));
  library.impl("project_backward", TORCH_BOX(&project_backward));
  library.impl("parameter_gradients", TORCH_BOX(&parameter_gradients));
}

}  // namespace fastops::gemm
