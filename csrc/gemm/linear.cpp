// A linear layer's forward and backward, each in one call: every call from Python costs as much as a launch.
#include "gemm/product.h"
#include "gemm/rope_step.h"
#include "gemm/steps/accumulate.h"

namespace fastops::gemm {
namespace {

Matrix weight_matrix(const Call& call, const Tensor& weight) {
  call.require(weight.dim() == 2, "a 2-D weight");
  return Matrix::batched(call, weight);
}

MaybeTensor new_output_if(bool wanted, Product& product, int index, const Tensor& like) {
  return wanted ? MaybeTensor(product.new_output(index, like)) : std::nullopt;
}

// A second input and its weight, whose product is added before the epilogue.
void extend(Call& call, Product& product, const MaybeTensor& x, const MaybeTensor& matrix, const MaybeTensor& up = {}) {
  call.require(x.has_value() == matrix.has_value(), "a second input together with its weight");
  if (!x) return;
  product.extend(Matrix::flattened(call, *x), weight_matrix(call, *matrix).t(),
                 weight_matrix(call, up.value_or(*matrix)).t());
}

Tensor linear_forward(Tensor x, Tensor matrix, MaybeTensor bias, MaybeTensor residual, ScalarType dtype, bool tf32,
                      MaybeTensor x2, MaybeTensor matrix2) {
  Call call("linear_forward", x);
  Product product(call, Matrix::flattened(call, x), weight_matrix(call, matrix).t(), tf32);
  extend(call, product, x2, matrix2);
  product.set_output_dtype(dtype_of(dtype));
  product.set_bias(bias);
  if (residual) product.set_steps(AddResidual{}), product.set_input(0, residual);
  Tensor y = product.new_output(0, x);
  product.run();
  return y;
}

std::tuple<Tensor, MaybeTensor> linear_activation_forward(Tensor x, Tensor matrix, MaybeTensor bias,
                                                          std::string activation, bool save, bool tf32, MaybeTensor x2,
                                                          MaybeTensor matrix2) {
  Call call("linear_activation_forward", x);
  Product product(call, Matrix::flattened(call, x), weight_matrix(call, matrix).t(), tf32);
  extend(call, product, x2, matrix2);
  product.set_bias(bias);
  product.set_steps(Activate{.function = activation_named(activation)});
  std::tuple results{product.new_output(0, x), new_output_if(save, product, 1, x)};
  product.run();
  return results;
}

std::tuple<Tensor, MaybeTensor, MaybeTensor> linear_gate_forward(Tensor x, Tensor gate, MaybeTensor gate_bias,
                                                                 Tensor up, MaybeTensor up_bias, std::string activation,
                                                                 bool save, bool tf32, MaybeTensor x2,
                                                                 MaybeTensor gate2, MaybeTensor up2) {
  Call call("linear_gate_forward", x);
  call.require(gate2.has_value() == up2.has_value(), "second weights for both layers or neither");
  call.require(gate.sizes().equals(up.sizes()), "two weights of one shape");
  Product product(call, Matrix::flattened(call, x), weight_matrix(call, gate).t(), tf32);
  extend(call, product, x2, gate2, up2);
  product.set_bias(gate_bias, up_bias);
  product.set_steps(Activate{.function = activation_named(activation)}, Gate{});
  std::tuple results{product.new_output(0, x), new_output_if(save, product, 1, x), new_output_if(save, product, 2, x)};
  product.run(weight_matrix(call, up).t());
  return results;
}

Tensor linear_rope_forward(Tensor x, Tensor matrix, MaybeTensor bias, Tensor cos, Tensor sin, int64_t heads,
                           int64_t head_size, bool interleaved, bool tf32, MaybeTensor x2, MaybeTensor matrix2) {
  Call call("linear_rope_forward", x);
  Product product(call, Matrix::flattened(call, x), weight_matrix(call, matrix).t(), tf32);
  extend(call, product, x2, matrix2);
  product.set_bias(bias);
  product.set_steps(rope_step(call, x, product.p.n, cos, sin, heads, head_size, interleaved));
  Tensor y = product.new_output(0, x);
  product.run();
  return y;
}

// The gradients of a layer's parameters, each asked for by its dtype. The weight's needs x, and with `total` it is
// added to that instead.
struct Wgrad {
  MaybeTensor grad_weight, grad_bias;
  std::optional<Product> product;  // with its operands set, if there is anything to compute

  Wgrad(Call& call, const Matrix& grad, const MaybeTensor& x, MaybeDType weight_dtype, MaybeDType bias_dtype, bool tf32,
        const Tensor* total = nullptr) {
    call.require(weight_dtype.has_value() + (total != nullptr) == x.has_value(), "x with either weight_dtype or total");
    const DType accumulator = accumulator_of(grad.buffer.dtype);
    Matrix right = x ? Matrix::flattened(call, *x) : grad;
    const int64_t shape[] = {grad.cols(), right.cols()};
    if (weight_dtype) grad_weight = call.empty(shape, dtype_of(*weight_dtype));
    if (total)
      call.require(total->is_contiguous() && total->sizes().equals(shape), "a contiguous total like the weight");
    if (bias_dtype) {
      call.require_accumulates_in(dtype_of(*bias_dtype), accumulator);
      grad_bias = call.empty({grad.cols()}, dtype_of(*bias_dtype));
    }
    Buffer out = total ? call.buffer(*total) : grad_weight ? call.buffer(*grad_weight) : Buffer{};
    if (!out && (!grad_bias || grad.cols() == 0)) return;
    const bool accumulates = out && total;
    if (!out) {  // The bias's gradient is a by-product of the weight's. Alone, it rides on a product of one column.
      right = grad;
      right.sizes[Matrix::kCols] = 1;
      out = call.workspace(grad.cols(), accumulator);
    }
    Problem& p = product.emplace(call, grad.t(), right, tf32).p;
    product->set_output_dtype(out.dtype);
    p.epilogue.outputs[0] = out.data;
    if (accumulates) accumulate(p.epilogue, p.dtype);
    if (grad_bias) p.row_sums = call.buffer(*grad_bias);
    product->set_operands();
  }
};

// The gradient of x needs the weight, and is multiplied by each derivative, or added to the addend.
struct Dgrad {
  MaybeTensor grad_x, second_grad_x;
  std::optional<Product> product;  // as in Wgrad
  Matrix grad_rows;                // If the product had to copy them, this is the copy.

  Dgrad(Call& call, const Tensor& grad, const MaybeTensor& matrix, const MaybeTensor& derivative,
        const MaybeTensor& second_derivative, const MaybeTensor& addend, bool tf32, const MaybeTensor& grad2,
        const MaybeTensor& matrix2)
      : grad_rows(Matrix::flattened(call, grad)) {
    call.require(derivative ? !addend : !second_derivative, "derivatives or an addend, not both");
    if (!matrix) return;
    product.emplace(call, grad_rows, weight_matrix(call, *matrix), tf32);
    call.require(grad2.has_value() == matrix2.has_value(), "a second gradient together with its weight");
    if (grad2) product->extend(Matrix::flattened(call, *grad2), weight_matrix(call, *matrix2));
    if (addend) product->set_steps(AddResidual{});
    if (derivative)
      second_derivative ? product->set_steps(MulDerivatives<2>{}) : product->set_steps(MulDerivatives<1>{});
    product->set_input(0, addend ? addend : derivative);
    product->set_input(1, second_derivative);
    grad_x = product->new_output(0, grad);
    second_grad_x = new_output_if(second_derivative.has_value(), *product, 1, grad);
    if (product->is_empty()) {
      product.reset();
    } else {
      product->set_operands();
      if (!grad2) grad_rows = product->a();
    }
  }
};

// For two products that do not depend on each other, and whose operands are set. Either may be absent.
void run_products(const Gpu& gpu, std::optional<Product>& first, std::optional<Product>& second) {
  if (first && second) {
    const auto [first_plan, second_plan] = make_plans(gpu, first->p, first->path(), second->p, second->path());
    run_both(gpu, first->task(first_plan), second->task(second_plan));
  } else if (std::optional<Product>& only = first ? first : second) {
    run(gpu, only->task(only->plan()));
  }
}

using FourGradients = std::tuple<MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor>;

FourGradients run_backward(const Gpu& gpu, Dgrad& dgrad, Wgrad&& wgrad) {
  run_products(gpu, dgrad.product, wgrad.product);
  return {std::move(dgrad.grad_x), std::move(dgrad.second_grad_x), std::move(wgrad.grad_weight),
          std::move(wgrad.grad_bias)};
}

FourGradients linear_backward(Tensor grad, MaybeTensor x, MaybeDType weight_dtype, MaybeDType bias_dtype,
                              MaybeTensor matrix, MaybeTensor derivative, MaybeTensor second_derivative,
                              MaybeTensor addend, bool tf32, MaybeTensor grad2, MaybeTensor matrix2) {
  Call call("linear_backward", grad);
  Dgrad dgrad(call, grad, matrix, derivative, second_derivative, addend, tf32, grad2, matrix2);
  return run_backward(call.gpu(), dgrad, Wgrad(call, dgrad.grad_rows, x, weight_dtype, bias_dtype, tf32));
}

FourGradients linear_backward_accumulate(Tensor total, Tensor grad, MaybeTensor x, MaybeDType weight_dtype,
                                         MaybeDType bias_dtype, MaybeTensor matrix, MaybeTensor derivative,
                                         MaybeTensor second_derivative, MaybeTensor addend, bool tf32,
                                         MaybeTensor grad2, MaybeTensor matrix2) {
  Call call("linear_backward_accumulate", grad);
  Dgrad dgrad(call, grad, matrix, derivative, second_derivative, addend, tf32, grad2, matrix2);
  return run_backward(call.gpu(), dgrad, Wgrad(call, dgrad.grad_rows, x, weight_dtype, bias_dtype, tf32, &total));
}

// Of two layers at once. A weight has few tiles, and two fill the GPU better than one.
FourGradients linear_wgrad_pair(Tensor grad, MaybeTensor x, MaybeDType weight_dtype, MaybeDType bias_dtype,
                                Tensor other_grad, MaybeTensor other_x, MaybeDType other_weight_dtype,
                                MaybeDType other_bias_dtype, bool tf32) {
  Call call("linear_wgrad_pair", grad);
  Wgrad one(call, Matrix::flattened(call, grad), x, weight_dtype, bias_dtype, tf32);
  Wgrad other(call, Matrix::flattened(call, other_grad), other_x, other_weight_dtype, other_bias_dtype, tf32);
  run_products(call.gpu(), one.product, other.product);
  return {std::move(one.grad_weight), std::move(one.grad_bias), std::move(other.grad_weight),
          std::move(other.grad_bias)};
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("linear_forward", TORCH_BOX(&linear_forward));
  library.impl("linear_activation_forward", TORCH_BOX(&linear_activation_forward));
  library.impl("linear_gate_forward", TORCH_BOX(&linear_gate_forward));
  library.impl("linear_rope_forward", TORCH_BOX(&linear_rope_forward));
  library.impl("linear_backward", TORCH_BOX(&linear_backward));
  library.impl("linear_backward_accumulate", TORCH_BOX(&linear_backward_accumulate));
  library.impl("linear_wgrad_pair", TORCH_BOX(&linear_wgrad_pair));
}

}  // namespace fastops::gemm
