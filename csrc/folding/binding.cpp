#include "folding/folding.h"
#include "gemm/product.h"

namespace fastops::folding {
namespace {

using gemm::Matrix;

// Every kernel of the family reads whole vectors.
class FoldingCall : public Call {
 public:
  using Call::Call;

  Buffer aligned(const MaybeTensor& tensor, int64_t count) {
    const Buffer given = contiguous(tensor, count);
    return reinterpret_cast<uintptr_t>(given.data) % 16 == 0 ? given : buffer(copy_of(*tensor));
  }

  template <typename T>
  T* aligned(const MaybeTensor& tensor, int64_t count) {
    const DType dtype = std::is_same_v<T, float> ? DType::f32 : DType::bf16;
    require(!tensor || dtype_of(*tensor) == dtype, "float32 sums, and otherwise bfloat16");
    return aligned(tensor, count).as<T>();
  }

  Unit unit(const Tensor& weight, const MaybeTensor& gain, const Tensor& input_sums, int64_t pixels, double eps) {
    require(weight.dim() == 2 && weight.numel() > 0 && weight.numel() <= INT32_MAX && pixels > 0,
            "a 2-D weight, and some pixels");
    const int outputs = weight.size(0), inputs = weight.size(1);
    require(outputs % 4 == 0 && inputs % 8 == 0 && inputs <= kMostInputs,
            "outputs in fours, and 8 to 512 inputs in eights");
    require_accumulates_in(dtype_of(weight), DType::f32);
    return {.outputs = outputs,
            .inputs = inputs,
            .pixels = float(pixels),
            .eps = float(eps),
            .weight = aligned(weight, weight.numel()),
            .gain = side_operand(gain, outputs, DType::f32),
            .input_sums = aligned<float>(input_sums, inputs)};
  }

  Fold fold(const Unit& unit, const Tensor& folded, const Tensor& moments, const Tensor& covariances) {
    return {aligned<bf16>(folded, unit.outputs * unit.inputs), aligned<float>(moments, 3 * unit.outputs),
            aligned<float>(covariances, unit.outputs * unit.inputs)};
  }
};

std::tuple<Tensor, Tensor> pixel_sums(Tensor left, Tensor right) {
  FoldingCall call("pixel_sums", left);
  const auto [pixels, rows] = call.as_rows(left);
  const int64_t cols = call.as_rows(right).second;
  call.require(best_path(call.gpu()) == Path::sm90 && pixels > 0 && pixels < 1 << 30, "Hopper, and 1 to 2^30 pixels");
  call.require(rows % 8 == 0 && cols % 8 == 0 && rows * cols > 0 && rows * cols <= INT32_MAX, "widths in eights");
  Tensor products = call.empty({rows, cols}, DType::f32), sums = call.empty({rows}, DType::f32);
  const PixelSums p{.left = call.aligned<bf16>(left, pixels * rows),
                    .right = call.aligned<bf16>(right, pixels * cols),
                    .pixels = pixels,
                    .rows = int(rows),
                    .cols = int(cols),
                    .products = call.buffer(products),
                    .sums = call.buffer(sums)};
  sum_over_pixels(call.gpu(), p,
                  call.workspace(pixel_splits(call.gpu(), p) * rows * (cols + 1), DType::f32).as<float>());
  return {products, sums};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> fold_norm(Tensor weight, MaybeTensor gain, Tensor input_sums, int64_t pixels,
                                                     double eps, Tensor products, MaybeTensor bias,
                                                     MaybeTensor other_bias, ScalarType dtype) {
  FoldingCall call("fold_norm", weight);
  const Unit unit = call.unit(weight, gain, input_sums, pixels, eps);
  Tensor folded = call.empty(weight.sizes(), dtype_of(dtype)), covariances = call.empty(weight.sizes(), DType::f32);
  Tensor moments = call.empty({1, 3, unit.outputs}, DType::f32), folded_bias = call.empty({unit.outputs}, DType::f32);
  fold(call.gpu(), unit, call.aligned<float>(products, unit.inputs * unit.inputs),
       call.side_operand(bias, unit.outputs, DType::f32), call.side_operand(other_bias, unit.outputs, DType::f32),
       call.fold(unit, folded, moments, covariances), call.buffer(folded_bias).as<float>());
  return {folded_bias, folded, moments, covariances};
}

std::tuple<MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor> unfold_gradients(
    Tensor weight, MaybeTensor gain, Tensor input_sums, int64_t pixels, double eps, Tensor folded, Tensor moments,
    Tensor covariances, Tensor products, Tensor sums, bool needs_input, MaybeDType weight_dtype, MaybeDType gain_dtype,
    MaybeDType bias_dtype) {
  FoldingCall call("unfold_gradients", weight);
  const Unit unit = call.unit(weight, gain, input_sums, pixels, eps);
  MaybeTensor feedback = call.maybe_empty(needs_input, {unit.inputs, unit.inputs}, DType::bf16),
              offset = call.maybe_empty(needs_input, {unit.inputs}, DType::f32),
              grad_weight = call.maybe_output(weight_dtype, weight.sizes(), DType::f32),
              grad_gain = call.maybe_output(gain_dtype, {unit.outputs}, DType::f32),
              grad_bias = call.maybe_output(bias_dtype, {unit.outputs}, DType::f32);
  unfold(call.gpu(), unit, call.fold(unit, folded, moments, covariances),
         {.products = call.aligned<float>(products, weight.numel()),
          .sums = call.aligned<float>(sums, unit.outputs),
          .weight = call.buffer(grad_weight),
          .gain = call.buffer(grad_gain),
          .bias = call.buffer(grad_bias),
          .feedback = call.buffer(feedback).as<bf16>(),
          .offset = call.buffer(offset).as<float>(),
          .slopes = call.workspace(unit.outputs, DType::f32).as<float>()});
  return {feedback, offset, grad_weight, grad_gain, grad_bias};
}

std::tuple<Tensor, Tensor> rectified_linear(Tensor x, Tensor matrix, Tensor bias, MaybeTensor residual, MaybeTensor x2,
                                            MaybeTensor matrix2) {
  FoldingCall call("rectified_linear", x);
  gemm::Product product(call, Matrix::flattened(call, x), Matrix::batched(call, matrix).t(), false);
  gemm::Problem& p = product.p;
  call.require(product.path() == Path::sm90 && p.dtype == DType::bf16 && p.n % 32 == 0 && !product.is_empty(),
               "bfloat16 on Hopper, some rows, and a multiple of 32 outputs");
  call.require(x2.has_value() == matrix2.has_value(), "a second input together with its weight");
  if (x2) product.extend(Matrix::flattened(call, *x2), Matrix::batched(call, *matrix2).t());
  product.set_bias(bias);
  p.epilogue.inputs[0] = call.aligned<bf16>(residual, p.m * p.n);
  Tensor y = product.new_output(0, x), signs = call.empty({p.m * p.n / 32}, DType::i32);
  product.set_operands();
  rectified_product(call.gpu(), p, call.buffer(signs).as<uint32_t>());
  return {y, signs};
}

Tensor rectified_linear_gradient(Tensor grad, MaybeTensor other_grad, Tensor signs) {
  FoldingCall call("rectified_gradient", grad);
  const int64_t count = grad.numel();
  call.require(count > 0 && count % 32 == 0, "a positive multiple of 32 elements");
  Tensor out = call.empty(grad.sizes(), DType::bf16);
  rectified_gradient(call.gpu(), call.aligned<bf16>(grad, count), call.aligned<bf16>(other_grad, count),
                     call.contiguous(signs, count / 32, DType::i32).as<uint8_t>(), call.buffer(out).as<bf16>(), count);
  return out;
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("pixel_sums", TORCH_BOX(&pixel_sums));
  library.impl("fold_norm", TORCH_BOX(&fold_norm));
  library.impl("unfold_gradients", TORCH_BOX(&unfold_gradients));
  library.impl("rectified_linear", TORCH_BOX(&rectified_linear));
  library.impl("rectified_gradient", TORCH_BOX(&rectified_linear_gradient));
}

}  // namespace fastops::folding
