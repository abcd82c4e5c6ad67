#include "batch_norm/batch_norm.h"
#include "binding/channel_order.h"

namespace fastops {
namespace {

class BatchNormCall : public ChannelCall {
 public:
  BatchNormCall(const char* op, const Tensor& x)
      : ChannelCall(op, x), sizes(shape_of(x)), dtype(dtype_of(x)), accumulator(accumulator_of(dtype)) {
    const int64_t plane = std::accumulate(sizes.begin() + 2, sizes.end(), int64_t{1}, std::multiplies());
    shape = channels_last ? ChannelShape{sizes[0] * plane, sizes[1], 1} : ChannelShape{sizes[0], sizes[1], plane};
  }

  Buffer like_x(const MaybeTensor& tensor) { return in_order(tensor, sizes, dtype); }

  Buffer per_channel(const MaybeTensor& tensor) { return side_operand(tensor, shape.channels, accumulator); }

  Normalization normalization(const Tensor& x, const MaybeTensor& residual, const MaybeTensor& weight,
                              const MaybeTensor& bias, const Tensor& mean, const Tensor& variance, double eps,
                              const std::string& activation) {
    return {.shape = shape,
            .x = like_x(x),
            .residual = like_x(residual),
            .mean = per_channel(mean),
            .variance = per_channel(variance),
            .weight = per_channel(weight),
            .bias = per_channel(bias),
            .eps = eps,
            .activation = activation == "none" ? std::nullopt : std::optional(activation_named(activation))};
  }

  // In 32-bit words, each for four vectors.
  int64_t sign_words() const {
    require(shape.inner == 1 && shape.channels * size_of(dtype) % 64 == 0,
            "signs for channels-last pixels of 64 bytes");
    return shape.outer * shape.channels * size_of(dtype) / 64;
  }

  Signs signs_in(const Tensor& words) { return {contiguous(words, sign_words(), DType::i32).as<uint8_t>()}; }

  const Shape sizes;
  const DType dtype, accumulator;
  ChannelShape shape;
};

// The moments are taken from x unless they are given. Without a momentum, the running averages are cumulative.
std::tuple<Tensor, Tensor> batch_statistics(Tensor x, MaybeTensor moments, MaybeTensor running_mean,
                                            MaybeTensor running_variance, MaybeTensor batches,
                                            std::optional<double> momentum) {
  BatchNormCall call("batch_statistics", x);
  const int64_t channels = call.shape.channels;
  call.require(running_mean.has_value() == running_variance.has_value(), "both running statistics, or neither");
  call.require(momentum || batches, "a momentum or a count of batches");
  Tensor mean = call.empty({channels}, call.accumulator), variance = call.empty({channels}, call.accumulator);
  if (channels == 0) return {mean, variance};

  // A strided running statistic is updated in a copy.
  const auto staged = [&](const MaybeTensor& running) -> MaybeTensor {
    return running && !running->is_contiguous() ? call.copy_of(*running) : running;
  };
  const MaybeTensor next_mean = staged(running_mean), next_variance = staged(running_variance);
  StatisticsParams p{.parts = moments ? moments->numel() / (3 * channels) : 0,
                     .shape = call.shape,
                     .mean = call.buffer(mean),
                     .variance = call.buffer(variance),
                     .running_mean = call.per_channel(next_mean),
                     .running_variance = call.per_channel(next_variance),
                     .batches = call.contiguous(batches, 1, DType::i64).as<int64_t>(),
                     .momentum = momentum.value_or(0),
                     .cumulative = !momentum};
  if (p.parts > 0) {
    p.moments = call.contiguous(moments, p.parts * 3 * channels, call.accumulator);
  } else if (x.numel() > 0) {
    p.parts = parts_of(call.gpu(), call.shape, call.dtype);
    p.moments = call.workspace(p.parts * 3 * channels, call.accumulator);
    take_moments(call.gpu(), call.shape, call.like_x(x), p.moments);
  }
  merge_moments(call.gpu(), p);
  if (running_mean && !running_mean->is_contiguous()) Call::copy_into(*running_mean, *next_mean);
  if (running_variance && !running_variance->is_contiguous()) Call::copy_into(*running_variance, *next_variance);
  return {mean, variance};
}

// Whether the statistics are the batch's own matters only to the gradient.
Tensor batch_normalize(Tensor x, MaybeTensor residual, MaybeTensor weight, MaybeTensor bias, Tensor mean,
                       Tensor variance, double eps, std::string activation, bool /*training*/) {
  BatchNormCall call("batch_normalize", x);
  Tensor y = call.empty_in_order(call.sizes, call.dtype);
  if (x.numel() == 0) return y;
  normalize_channels(call.gpu(), call.normalization(x, residual, weight, bias, mean, variance, eps, activation),
                     call.buffer(y), {});
  return y;
}

std::tuple<Tensor, Tensor> batch_normalize_with_signs(Tensor x, Tensor residual, MaybeTensor weight, MaybeTensor bias,
                                                      Tensor mean, Tensor variance, double eps) {
  BatchNormCall call("batch_normalize_with_signs", x);
  Tensor y = call.empty_in_order(call.sizes, call.dtype), signs = call.empty({call.sign_words()}, DType::i32);
  if (x.numel() == 0) return {y, signs};
  normalize_channels(call.gpu(), call.normalization(x, residual, weight, bias, mean, variance, eps, "relu"),
                     call.buffer(y), call.signs_in(signs));
  return {y, signs};
}

// `y` is the output, or its signs.
std::tuple<Tensor, Tensor, Tensor, Tensor> batch_normalize_backward(Tensor grad_y, MaybeTensor other_grad_y,
                                                                    MaybeTensor y, Tensor x, MaybeTensor residual,
                                                                    MaybeTensor weight, MaybeTensor bias, Tensor mean,
                                                                    Tensor variance, double eps, std::string activation,
                                                                    bool training, bool needs_input,
                                                                    MaybeDType weight_dtype, MaybeDType bias_dtype) {
  BatchNormCall call("batch_normalize_backward", x);
  const int64_t channels = call.shape.channels;
  Tensor grad_x = call.empty_in_order(call.sizes, call.dtype, needs_input);
  Tensor grad_z = call.empty_in_order(call.sizes, call.dtype, other_grad_y || y || residual);
  Tensor grad_weight = call.optional_output(weight_dtype, {channels}, call.accumulator);
  Tensor grad_bias = call.optional_output(bias_dtype, {channels}, call.accumulator);
  if (channels == 0) return {grad_x, grad_z, grad_weight, grad_bias};

  const int64_t parts = parts_of(call.gpu(), call.shape, call.dtype);
  const bool has_signs = y && dtype_of(*y) == DType::i32;
  const Buffer sums = call.workspace((1 + parts) * 2 * channels, call.accumulator);
  normalize_channels_backward(call.gpu(),
                              call.normalization(x, residual, weight, bias, mean, variance, eps, activation),
                              {.grad_y = call.like_x(grad_y),
                               .other_grad_y = call.like_x(other_grad_y),
                               .y = has_signs ? Buffer{} : call.like_x(y),
                               .signs = has_signs ? call.signs_in(*y) : Signs{},
                               .grad_z = call.buffer(grad_z),
                               .grad_x = call.buffer(grad_x),
                               .grad_weight = call.buffer(grad_weight),
                               .grad_bias = call.buffer(grad_bias),
                               .partial_sums = {sums.as<char>() + 2 * channels * size_of(sums.dtype), sums.dtype},
                               .mean_sums = training && needs_input ? sums : Buffer{}});
  return {grad_x, grad_z, grad_weight, grad_bias};
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("batch_statistics", TORCH_BOX(&batch_statistics));
  library.impl("batch_normalize", TORCH_BOX(&batch_normalize));
  library.impl("batch_normalize_with_signs", TORCH_BOX(&batch_normalize_with_signs));
  library.impl("batch_normalize_backward", TORCH_BOX(&batch_normalize_backward));
}

}  // namespace fastops
