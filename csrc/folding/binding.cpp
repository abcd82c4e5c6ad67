#include "binding/channel_order.h"
#include "folding/folding.h"
#include "gemm/product.h"

namespace fastops::folding {
namespace {

using gemm::Matrix;

// Every kernel of the family reads whole vectors.
class FoldingCall : public ChannelCall {
 public:
  FoldingCall(const char* op, const Tensor& first) : ChannelCall(op, first, true), sizes_(shape_of(first)) {
    require(best_path(gpu()) == Path::sm90, "a GPU of compute capability 9.0");
    require(sizes_.size() == 4 && first.numel() > 0 && pixels() < 1 << 29, "4-D images of 1 to 2^29 pixels");
  }

  int64_t pixels() const { return sizes_[0] * sizes_[2] * sizes_[3]; }

  Shape shape(int64_t channels) const { return {sizes_[0], channels, sizes_[2], sizes_[3]}; }

  // The tensor itself if it is channels-last and aligned, and otherwise such a copy.
  Tensor images(const Tensor& tensor, int64_t channels) {
    require(dtype_of(tensor) == DType::bf16 && channels % 8 == 0, "bfloat16 images with channels in eights");
    if (is_in_order(tensor, shape(channels)) && is_aligned(buffer(tensor))) return tensor;
    const Tensor copy = keep_alive(empty_in_order(shape(channels), DType::bf16));
    copy_into(copy, tensor);
    return copy;
  }

  bf16* data_of(const MaybeTensor& tensor, int64_t channels) {
    return tensor ? buffer(images(*tensor, channels)).as<bf16>() : nullptr;
  }

  Tensor rows_of(const Tensor& tensor, int64_t channels) {
    return view_of(images(tensor, channels), {pixels(), channels}, {channels, 1});
  }

  // The weight is [outputs, inputs, 1, 1].
  Unit unit(const Tensor& weight, const MaybeTensor& gain, double eps) {
    require(weight.dim() == 4 && weight.size(0) < 1 << 20 && weight.size(1) <= kMostInputs,
            "a 4-D weight with at most 512 inputs");
    const int outputs = weight.size(0), inputs = weight.size(1);
    require(outputs > 0 && outputs % 32 == 0, "a multiple of 32 outputs");
    require_accumulates_in(dtype_of(weight), DType::f32);
    return {outputs,
            inputs,
            float(pixels()),
            float(eps),
            aligned(weight, outputs * inputs),
            side_operand(gain, outputs, DType::f32)};
  }

  Fold fold(const Unit& unit, const Tensor& folded, const Tensor& means, const Tensor& moments,
            const Tensor& covariances) {
    const auto floats = [&](const Tensor& tensor, int count) {
      require(dtype_of(tensor) == DType::f32, "float32 statistics");
      return aligned(tensor, count).as<float>();
    };
    require(dtype_of(folded) == DType::bf16, "a folded weight in bfloat16");
    return {aligned(folded, unit.outputs * unit.inputs).as<bf16>(), floats(means, unit.inputs),
            floats(moments, 3 * unit.outputs), floats(covariances, unit.outputs * unit.inputs)};
  }

  float* sum(const PixelSums& p) {
    float* sums = workspace(int64_t{pixel_splits(gpu(), p)} * p.size(), DType::f32).as<float>();
    sum_over_pixels(gpu(), p, sums);
    return sums;
  }

 private:
  static bool is_aligned(Buffer buffer) { return reinterpret_cast<uintptr_t>(buffer.data) % 16 == 0; }

  Buffer aligned(const Tensor& tensor, int64_t count) {
    const Buffer given = contiguous(tensor, count);
    return is_aligned(given) ? given : buffer(copy_of(tensor));
  }

  const Shape sizes_;
};

Tensor transposed(const Tensor& matrix) {
  return view_of(matrix, {matrix.size(1), matrix.size(0)}, {matrix.stride(1), matrix.stride(0)});
}

// a * b + a2 * b2 + bias, by the gemm family's kernels.
Tensor sum_of_products(const Tensor& a, const Tensor& b, const Tensor& a2, const Tensor& b2, const Tensor& bias) {
  using torch::stable::detail::from;
  StableIValue stack[] = {from(a),
                          from(transposed(b)),
                          from(MaybeTensor(bias)),
                          from(MaybeTensor()),
                          from(ScalarType::BFloat16),
                          from(false),
                          from(MaybeTensor(a2)),
                          from(MaybeTensor(transposed(b2)))};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("fastops::linear_forward", "", stack, TORCH_ABI_VERSION));
  return torch::stable::detail::to<Tensor>(stack[0]);
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> fold_norm(Tensor x, Tensor weight, MaybeTensor gain, double eps,
                                                             MaybeTensor bias, MaybeTensor other_bias) {
  FoldingCall call("fold_norm", x);
  const Unit unit = call.unit(weight, gain, eps);
  const Shape matrix{unit.outputs, unit.inputs};
  Tensor folded_bias = call.empty({unit.outputs}, DType::f32), folded = call.empty(matrix, DType::bf16),
         means = call.empty({unit.inputs}, DType::f32), moments = call.empty({1, 3, unit.outputs}, DType::f32),
         covariances = call.empty(matrix, DType::f32);
  const bf16* pixels = call.data_of(x, unit.inputs);
  fold(call.gpu(), unit, call.sum({pixels, pixels, call.pixels(), unit.inputs, unit.inputs}),
       call.side_operand(bias, unit.outputs, DType::f32), call.side_operand(other_bias, unit.outputs, DType::f32),
       call.fold(unit, folded, means, moments, covariances), call.buffer(folded_bias).as<float>());
  return {folded_bias, folded, means, moments, covariances};
}

std::tuple<MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor> folded_norm_backward(
    Tensor grad, Tensor x, Tensor weight, MaybeTensor gain, double eps, Tensor folded, Tensor means, Tensor moments,
    Tensor covariances, bool needs_input, MaybeDType weight_dtype, MaybeDType gain_dtype, MaybeDType bias_dtype) {
  FoldingCall call("folded_norm_backward", x);
  const Unit unit = call.unit(weight, gain, eps);
  const int outputs = unit.outputs, inputs = unit.inputs;
  const Tensor grad_rows = call.rows_of(grad, outputs), rows = call.rows_of(x, inputs);
  MaybeTensor grad_x, grad_weight, grad_gain = call.maybe_output(gain_dtype, {outputs}, DType::f32),
                                   grad_bias = call.maybe_output(bias_dtype, {outputs}, DType::f32);
  if (weight_dtype) {  // With the weight's strides for its sides of 1, which DDP compares too.
    call.require_accumulates_in(dtype_of(*weight_dtype), DType::f32);
    grad_weight = call.empty(weight.sizes(), {inputs, 1, weight.stride(2), weight.stride(3)}, dtype_of(*weight_dtype));
  }
  const MaybeTensor feedback = call.maybe_empty(needs_input, {inputs, inputs}, DType::bf16),
                    offset = call.maybe_empty(needs_input, {inputs}, DType::f32);
  const float* sums =
      call.sum({call.buffer(grad_rows).as<bf16>(), call.buffer(rows).as<bf16>(), call.pixels(), outputs, inputs});
  unfold(call.gpu(), unit, call.fold(unit, folded, means, moments, covariances),
         {.products = sums,
          .sums = sums + outputs * inputs,
          .weight = call.buffer(grad_weight),
          .gain = call.buffer(grad_gain),
          .bias = call.buffer(grad_bias),
          .feedback = call.buffer(feedback).as<bf16>(),
          .offset = call.buffer(offset).as<float>(),
          .slopes = call.workspace(outputs, DType::f32).as<float>()});
  if (needs_input) {
    const Shape shape = call.shape(inputs);
    grad_x = view_of(sum_of_products(grad_rows, folded, rows, *feedback, *offset), shape, call.strides_for(shape));
  }
  return {grad_x, grad_weight, grad_gain, grad_bias};
}

std::tuple<Tensor, Tensor> rectified_conv(Tensor x, Tensor matrix, Tensor bias, Tensor residual,
                                          MaybeTensor residual_matrix) {
  FoldingCall call("rectified_conv", x);
  const auto rows = [&](const Tensor& images) { return Matrix::batched(call, call.rows_of(images, images.size(1))); };
  gemm::Product product(call, rows(x), Matrix::batched(call, matrix).t(), false);
  gemm::Problem& p = product.p;
  call.require(p.n > 0 && p.n % 32 == 0 && residual.dim() == 4, "a multiple of 32 outputs, and a 4-D residual");
  if (residual_matrix) {
    product.extend(rows(residual), Matrix::batched(call, *residual_matrix).t());
  } else {
    p.epilogue.inputs[0] = call.data_of(residual, p.n);
  }
  Tensor y = call.empty_in_order(call.shape(p.n), DType::bf16), signs = call.empty({p.m * p.n / 32}, DType::i32);
  p.epilogue.outputs[0] = call.buffer(y).data;
  product.set_bias(bias);
  product.set_operands();
  rectified_product(call.gpu(), p, call.buffer(signs).as<uint32_t>());
  return {y, signs};
}

Tensor rectified_conv_gradient(Tensor grad, MaybeTensor other_grad, Tensor signs) {
  FoldingCall call("rectified_gradient", grad);
  const int64_t channels = grad.size(1), count = grad.numel();
  call.require(channels % 32 == 0, "a multiple of 32 channels");
  Tensor out = call.empty_in_order(call.shape(channels), DType::bf16);
  rectified_gradient(call.gpu(), call.data_of(grad, channels), call.data_of(other_grad, channels),
                     call.contiguous(signs, count / 32, DType::i32).as<uint8_t>(), call.buffer(out).as<bf16>(), count);
  return out;
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("fold_norm", TORCH_BOX(&fold_norm));
  library.impl("folded_norm_backward", TORCH_BOX(&folded_norm_backward));
  library.impl("rectified_conv", TORCH_BOX(&rectified_conv));
  library.impl("rectified_gradient", TORCH_BOX(&rectified_conv_gradient));
}

}  // namespace fastops::folding
