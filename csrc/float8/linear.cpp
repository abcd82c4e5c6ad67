// x @ matrix.T with each epilogue. Dgrad and wgrad are the same product, of transposed copies.
#include "float8/call.h"
#include "float8/product.h"
#include "gemm/rope_step.h"
#include "gemm/steps/accumulate.h"

namespace fastops::float8 {
namespace {

using gemm::Matrix;

// Set its epilogue as that of a gemm::Product, then run it.
class Product : public gemm::Product {
 public:
  // Beside the result's own dtype, `dtype` fixes the 16-bit one of the kernel, unless a second input does.
  Product(Float8Call& call, const Tensor& x, const Tensor& x_scales, const Tensor& matrix, const Tensor& matrix_scales,
          const MaybeTensor& x2, const MaybeTensor& matrix2, DType dtype, int64_t interval)
      : Product(call, call.in_pairs(x, half_dtype(dtype, x2)), call.in_pairs(matrix, half_dtype(dtype, x2))) {
    call.require(interval >= 0 && interval % kDepth == 0, "an interval of promotion that is a multiple of 128");
    call.require(x2.has_value() == matrix2.has_value(), "a second input together with its weight");
    set_output_dtype(dtype);
    is_rowwise_ = x_scales.numel() != 1 || matrix_scales.numel() != 1;
    scaling_ = {scales_of(x_scales, p.m), scales_of(matrix_scales, p.n), {}, int(smaller(interval / kDepth, 1 << 24))};
    if (!x2) return;
    const Matrix low = Matrix::flattened(call, *x2);
    extension_ = {.first_k = p.k, .k = low.cols()};
    extension_.a = second_operand(low, p.m), extension_.b = second_operand(Matrix::batched(call, *matrix2), p.n);
    p.extension = &extension_, p.k += extension_.k;
  }

  void set_up(const Tensor& up, const Tensor& scales, const MaybeTensor& up2) {
    const Matrix matrix = call_.in_pairs(up, p.dtype);
    call_.require(matrix.rows() == p.n && matrix.cols() == p.b.outer_stride, "two weights of one shape");
    call_.require(up2.has_value() == bool(p.extension), "second weights for both layers or neither");
    p.b_up = operand(matrix), scaling_.b_up = scales_of(scales, p.n);
    if (!up2) return;
    extension_.b_up = second_operand(Matrix::batched(call_, *up2), p.n);
    call_.require(extension_.b_up.outer_stride == extension_.b.outer_stride, "second weights of one layout");
  }

  MaybeTensor new_output_if(bool wanted, int index, const Tensor& like) {
    return wanted ? MaybeTensor(new_output(index, like)) : std::nullopt;
  }

  // Asks for the tensorwise scale of an output.
  MaybeTensor new_scale_if(bool wanted, int index) {
    const MaybeTensor scale = call_.maybe_empty(wanted, {1}, DType::f32);
    if (wanted) clear(call_.gpu(), scaling_.measured[index] = call_.buffer(scale).as<float>(), 1);
    return scale;
  }

  void run() {
    if (is_empty()) return;
    const Gpu& gpu = call_.gpu();
    const gemm::Plan plan = float8::make_plan(gpu, p, scaling_);
    float8::run(
        gpu, {p, plan, plan.is_split_k ? call_.workspace(float8::workspace_size(p, plan), DType::f32).data : nullptr},
        scaling_);
  }

 private:
  Product(Float8Call& call, const Matrix& a, const Matrix& b) : gemm::Product(call, a, b.t(), false), call_(call) {
    p.a = operand(a), p.b = operand(b);
  }

  static DType half_dtype(DType result, const MaybeTensor& x2) {
    return (x2 ? dtype_of(*x2) : result) == DType::f16 ? DType::f16 : DType::bf16;
  }

  static gemm::Operand operand(const Matrix& matrix) { return {matrix.buffer.data, matrix.strides[Matrix::kRows], 1}; }

  gemm::Operand second_operand(const Matrix& matrix, int64_t rows) {
    call_.require(matrix.rows() == rows && matrix.cols() == extension_.k && matrix.buffer.dtype == p.dtype &&
                      extension_.k > 0 && extension_.first_k > 0,
                  "a second pair of 16-bit operands that fits the first");
    return operand(matrix.with_addressable_rows(call_));
  }

  Scales scales_of(const Tensor& scales, int64_t rows) {
    return {call_.contiguous(scales, is_rowwise_ ? rows : 1, DType::f32).as<float>(), is_rowwise_};
  }

  Float8Call& call_;
  bool is_rowwise_;
  Scaling scaling_;
  gemm::Extension extension_;
};

// Every op starts with these.
#define FASTOPS_OPERANDS \
  Tensor x, Tensor x_scales, Tensor matrix, Tensor matrix_scales, MaybeTensor x2, MaybeTensor matrix2
#define FASTOPS_PASSED x, x_scales, matrix, matrix_scales, x2, matrix2

Tensor float8_linear(FASTOPS_OPERANDS, ScalarType dtype, int64_t interval, MaybeTensor bias, MaybeTensor residual) {
  Float8Call call("float8_linear", x);
  Product product(call, FASTOPS_PASSED, dtype_of(dtype), interval);
  product.set_bias(bias);
  if (residual) product.set_steps(gemm::AddResidual{}), product.set_input(0, residual);
  Tensor y = product.new_output(0, x);
  product.run();
  return y;
}

void float8_linear_accumulate(FASTOPS_OPERANDS, Tensor total, int64_t interval) {
  Float8Call call("float8_linear_accumulate", x);
  Product product(call, FASTOPS_PASSED, dtype_of(total), interval);
  gemm::Problem& p = product.p;
  call.require(total.is_contiguous() && total.sizes().equals({p.m, p.n}), "a contiguous total like the product");
  p.epilogue.outputs[0] = call.buffer(total).data;
  gemm::accumulate(p.epilogue, p.dtype);
  product.run();
}

using ThreeResults = std::tuple<Tensor, MaybeTensor, MaybeTensor>;
using FourResults = std::tuple<Tensor, MaybeTensor, MaybeTensor, MaybeTensor>;

ThreeResults float8_linear_activation(FASTOPS_OPERANDS, ScalarType dtype, MaybeTensor bias, std::string activation,
                                      bool save, bool measure) {
  Float8Call call("float8_linear_activation", x);
  Product product(call, FASTOPS_PASSED, dtype_of(dtype), 0);
  product.set_bias(bias);
  product.set_steps(gemm::Activate{.function = activation_named(activation)});
  ThreeResults results{product.new_output(0, x), product.new_scale_if(measure, 0), product.new_output_if(save, 1, x)};
  product.run();
  return results;
}

FourResults float8_linear_gate(FASTOPS_OPERANDS, ScalarType dtype, MaybeTensor bias, std::string activation, bool save,
                               bool measure, Tensor up, Tensor up_scales, MaybeTensor up2, MaybeTensor up_bias) {
  Float8Call call("float8_linear_gate", x);
  Product product(call, FASTOPS_PASSED, dtype_of(dtype), 0);
  product.set_up(up, up_scales, up2);
  product.set_bias(bias, up_bias);
  product.set_steps(gemm::Activate{.function = activation_named(activation)}, gemm::Gate{});
  FourResults results{product.new_output(0, x), product.new_scale_if(measure, 0), product.new_output_if(save, 1, x),
                      product.new_output_if(save, 2, x)};
  product.run();
  return results;
}

Tensor float8_linear_rope(FASTOPS_OPERANDS, ScalarType dtype, MaybeTensor bias, Tensor cos, Tensor sin, int64_t heads,
                          int64_t head_size, bool interleaved) {
  Float8Call call("float8_linear_rope", x);
  Product product(call, FASTOPS_PASSED, dtype_of(dtype), 0);
  product.set_bias(bias);
  Tensor y = product.new_output(0, x);
  product.set_steps(gemm::rope_step(call, y, product.p.n, cos, sin, heads, head_size, interleaved));
  product.run();
  return y;
}

FourResults float8_linear_derivatives(FASTOPS_OPERANDS, ScalarType dtype, int64_t interval, Tensor derivative,
                                      MaybeTensor second_derivative, bool measure) {
  Float8Call call("float8_linear_derivatives", x);
  Product product(call, FASTOPS_PASSED, dtype_of(dtype), interval);
  const bool has_second = second_derivative.has_value();
  has_second ? product.set_steps(gemm::MulDerivatives<2>{}) : product.set_steps(gemm::MulDerivatives<1>{});
  product.set_input(0, derivative), product.set_input(1, second_derivative);
  FourResults results{product.new_output(0, x), product.new_scale_if(measure, 0),
                      product.new_output_if(has_second, 1, x), product.new_scale_if(measure && has_second, 1)};
  product.run();
  return results;
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("float8_linear", TORCH_BOX(&float8_linear));
  library.impl("float8_linear_accumulate", TORCH_BOX(&float8_linear_accumulate));
  library.impl("float8_linear_activation", TORCH_BOX(&float8_linear_activation));
  library.impl("float8_linear_gate", TORCH_BOX(&float8_linear_gate));
  library.impl("float8_linear_rope", TORCH_BOX(&float8_linear_rope));
  library.impl("float8_linear_derivatives", TORCH_BOX(&float8_linear_derivatives));
}

}  // namespace fastops::float8
