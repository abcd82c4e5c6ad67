#include "batch_norm/batch_norm.h"
#include "binding/channel_order.h"

namespace fastops {
namespace {

class BatchNormCall : public ChannelCall {
 public:
  BatchNormCall(const char* op, const Tensor& x, std::optional<int64_t> groups = {})
      : ChannelCall(op, x),
        sizes(shape_of(x)),
        dtype(dtype_of(x)),
        accumulator(accumulator_of(dtype)),
        groups(groups.value_or(0)) {
    require(!groups || (*groups > 0 && sizes[1] % *groups == 0), "groups that divide the channels");
    const int64_t plane = std::accumulate(sizes.begin() + 2, sizes.end(), int64_t{1}, std::multiplies());
    const int64_t samples = groups ? sizes[0] : 1, images = groups ? 1 : sizes[0];
    shape = channels_last ? ChannelShape{images * plane, sizes[1], 1, samples}
                          : ChannelShape{images, sizes[1], plane, samples};
  }

  Buffer like_x(const MaybeTensor& tensor) { return in_order(tensor, sizes, dtype); }

  Buffer per_channel(const MaybeTensor& tensor) { return side_operand(tensor, shape.channels, accumulator); }

  Buffer statistic(const Tensor& tensor) { return side_operand(tensor, shape.samples * shape.channels, accumulator); }

  // Returns the parts, and their number for each sample.
  std::pair<Buffer, int64_t> moments_of(Buffer x) {
    const int64_t parts = parts_of(gpu(), shape, dtype);
    const Buffer moments = workspace(shape.samples * parts * 3 * shape.channels, accumulator);
    take_moments(gpu(), shape, x, moments);
    return {moments, parts};
  }

  ChannelGradients with_workspaces(ChannelGradients p, bool has_own_statistics) {
    const int64_t table = 2 * shape.samples * shape.channels;
    const Buffer sums = workspace((1 + parts_of(gpu(), shape, dtype)) * table, accumulator);
    p.partial_sums = {sums.as<char>() + table * size_of(sums.dtype), sums.dtype};
    if (has_own_statistics && p.grad_x) p.through_statistics = sums;
    return p;
  }

  void run_gradients(const Normalization& norm, const ChannelGradients& p, bool has_own_statistics) {
    batch_norm_gradients(gpu(), norm, with_workspaces(p, has_own_statistics));
  }

  void require_result_dtype(DType result) const {
    require(result == dtype || result == accumulator, "a result in the input's dtype or in float32");
  }

  Normalization normalization(const Tensor& x, const MaybeTensor& residual, const MaybeTensor& weight,
                              const MaybeTensor& bias, const Tensor& mean, const Tensor& variance, double eps,
                              const std::string& activation) {
    return {.shape = shape,
            .x = like_x(x),
            .residual = like_x(residual),
            .mean = statistic(mean),
            .variance = statistic(variance),
            .weight = per_channel(weight),
            .bias = per_channel(bias),
            .eps = eps,
            .activation = activation == "none" ? std::nullopt : std::optional(activation_named(activation)),
            .groups = groups};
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
  const int64_t groups;
  ChannelShape shape;
};

// The gradients of one norm's input and parameters.
struct NormGradients {
  MaybeTensor x, weight, bias;

  NormGradients(BatchNormCall& call, bool needs_input, MaybeDType weight_dtype, MaybeDType bias_dtype)
      : x(needs_input ? MaybeTensor(call.empty_in_order(call.sizes, call.dtype)) : std::nullopt),
        weight(call.maybe_output(weight_dtype, {call.shape.channels}, call.accumulator)),
        bias(call.maybe_output(bias_dtype, {call.shape.channels}, call.accumulator)) {}

  ChannelGradients added_to(ChannelGradients p, const Call& call) const {
    p.grad_x = call.buffer(x), p.grad_weight = call.buffer(weight), p.grad_bias = call.buffer(bias);
    return p;
  }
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
    std::tie(p.moments, p.parts) = call.moments_of(call.like_x(x));
  }
  merge_moments(call.gpu(), p);
  if (running_mean && !running_mean->is_contiguous()) Call::copy_into(*running_mean, *next_mean);
  if (running_variance && !running_variance->is_contiguous()) Call::copy_into(*running_variance, *next_variance);
  return {mean, variance};
}

// Whether the statistics are the batch's own matters only to the gradient.
Tensor forward(Tensor x, MaybeTensor residual, MaybeTensor weight, MaybeTensor bias, Tensor mean, Tensor variance,
               double eps, std::string activation, bool /*training*/) {
  BatchNormCall call("batch_norm_forward", x);
  Tensor y = call.empty_in_order(call.sizes, call.dtype);
  if (x.numel() == 0) return y;
  batch_norm_forward(call.gpu(), call.normalization(x, residual, weight, bias, mean, variance, eps, activation),
                     call.buffer(y), {});
  return y;
}

std::tuple<Tensor, Tensor> batch_norm_with_signs(Tensor x, Tensor residual, MaybeTensor weight, MaybeTensor bias,
                                                 Tensor mean, Tensor variance, double eps) {
  BatchNormCall call("batch_norm_with_signs", x);
  Tensor y = call.empty_in_order(call.sizes, call.dtype), signs = call.empty({call.sign_words()}, DType::i32);
  if (x.numel() == 0) return {y, signs};
  batch_norm_forward(call.gpu(), call.normalization(x, residual, weight, bias, mean, variance, eps, "relu"),
                     call.buffer(y), call.signs_in(signs));
  return {y, signs};
}

// `y` is the output, or its signs.
std::tuple<MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor> batch_norm_backward(
    Tensor grad_y, MaybeTensor other_grad_y, MaybeTensor y, Tensor x, MaybeTensor residual, MaybeTensor weight,
    MaybeTensor bias, Tensor mean, Tensor variance, double eps, std::string activation, bool training, bool needs_input,
    MaybeDType weight_dtype, MaybeDType bias_dtype) {
  BatchNormCall call("batch_norm_backward", x);
  const NormGradients grads(call, needs_input, weight_dtype, bias_dtype);
  MaybeTensor grad_z;
  if (other_grad_y || y || residual) grad_z = call.empty_in_order(call.sizes, call.dtype);
  if (call.shape.channels == 0) return {grads.x, grad_z, grads.weight, grads.bias};

  const bool has_signs = y && dtype_of(*y) == DType::i32;
  const ChannelGradients upstream{.grad_y = call.like_x(grad_y),
                                  .other_grad_y = call.like_x(other_grad_y),
                                  .y = has_signs ? Buffer{} : call.like_x(y),
                                  .signs = has_signs ? call.signs_in(*y) : Signs{},
                                  .grad_z = call.buffer(grad_z)};
  call.run_gradients(call.normalization(x, residual, weight, bias, mean, variance, eps, activation),
                     grads.added_to(upstream, call), training);
  return {grads.x, grad_z, grads.weight, grads.bias};
}

Tensor batch_norm_pair_forward(Tensor x, MaybeTensor weight, MaybeTensor bias, Tensor mean, Tensor variance, double eps,
                               bool /*training*/, Tensor x2, MaybeTensor weight2, MaybeTensor bias2, Tensor mean2,
                               Tensor variance2, double eps2, bool /*training2*/) {
  BatchNormCall call("batch_norm_pair_forward", x);
  Tensor y = call.empty_in_order(call.sizes, call.dtype);
  if (x.numel() == 0) return y;
  norm_pair_forward(call.gpu(),
                    {call.normalization(x, {}, weight, bias, mean, variance, eps, "none"),
                     call.normalization(x2, {}, weight2, bias2, mean2, variance2, eps2, "none")},
                    call.buffer(y));
  return y;
}

std::tuple<MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor> batch_norm_pair_backward(
    Tensor grad_y, MaybeTensor other_grad_y, Tensor x, MaybeTensor weight, MaybeTensor bias, Tensor mean,
    Tensor variance, double eps, bool training, Tensor x2, MaybeTensor weight2, MaybeTensor bias2, Tensor mean2,
    Tensor variance2, double eps2, bool training2, bool needs_input, MaybeDType weight_dtype, MaybeDType bias_dtype,
    bool needs_input2, MaybeDType weight_dtype2, MaybeDType bias_dtype2) {
  BatchNormCall call("batch_norm_pair_backward", x);
  const NormGradients main(call, needs_input, weight_dtype, bias_dtype);
  const NormGradients shortcut(call, needs_input2, weight_dtype2, bias_dtype2);
  if (call.shape.channels > 0) {
    const ChannelGradients upstream{.grad_y = call.like_x(grad_y),
                                    .other_grad_y = call.like_x(other_grad_y),
                                    .grad_z = call.workspace(x.numel(), call.dtype)};
    norm_pair_gradients(call.gpu(),
                        {call.normalization(x, {}, weight, bias, mean, variance, eps, "none"),
                         call.normalization(x2, {}, weight2, bias2, mean2, variance2, eps2, "none")},
                        call.with_workspaces(main.added_to(upstream, call), training),
                        call.with_workspaces(shortcut.added_to({}, call), training2));
  }
  return {main.x, main.weight, main.bias, shortcut.x, shortcut.weight, shortcut.bias};
}

std::tuple<Tensor, Tensor, Tensor> group_norm_forward(Tensor x, MaybeTensor weight, MaybeTensor bias, int64_t groups,
                                                      double eps, std::string activation, ScalarType dtype) {
  BatchNormCall call("group_norm_forward", x, groups);
  call.require_result_dtype(dtype_of(dtype));
  const Shape table{call.shape.samples, call.shape.channels};
  Tensor y = call.empty_in_order(call.sizes, dtype_of(dtype));
  Tensor mean = call.empty(table, call.accumulator), variance = call.empty(table, call.accumulator);
  if (mean.numel() == 0) return {y, mean, variance};

  const Normalization norm = call.normalization(x, {}, weight, bias, mean, variance, eps, activation);
  StatisticsParams p{.shape = call.shape, .mean = norm.mean, .variance = norm.variance};
  if (x.numel() > 0) std::tie(p.moments, p.parts) = call.moments_of(norm.x);
  merge_group_moments(call.gpu(), p, groups);
  if (x.numel() > 0) batch_norm_forward(call.gpu(), norm, call.buffer(y), {});
  return {y, mean, variance};
}

std::tuple<MaybeTensor, MaybeTensor, MaybeTensor> group_norm_backward(Tensor grad_y, Tensor x, MaybeTensor weight,
                                                                      MaybeTensor bias, Tensor mean, Tensor variance,
                                                                      int64_t groups, double eps,
                                                                      std::string activation, bool needs_input,
                                                                      MaybeDType weight_dtype, MaybeDType bias_dtype) {
  BatchNormCall call("group_norm_backward", x, groups);
  call.require_result_dtype(dtype_of(grad_y));
  const NormGradients grads(call, needs_input, weight_dtype, bias_dtype);
  if (call.shape.channels > 0) {
    call.run_gradients(call.normalization(x, {}, weight, bias, mean, variance, eps, activation),
                       grads.added_to({.grad_y = call.in_order(grad_y, call.sizes, dtype_of(grad_y))}, call), true);
  }
  return {grads.x, grads.weight, grads.bias};
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("batch_statistics", TORCH_BOX(&batch_statistics));
  library.impl("batch_norm_forward", TORCH_BOX(&forward));
  library.impl("batch_norm_with_signs", TORCH_BOX(&batch_norm_with_signs));
  library.impl("batch_norm_backward", TORCH_BOX(&batch_norm_backward));
  library.impl("batch_norm_pair_forward", TORCH_BOX(&batch_norm_pair_forward));
  library.impl("batch_norm_pair_backward", TORCH_BOX(&batch_norm_pair_backward));
  library.impl("group_norm_forward", TORCH_BOX(&group_norm_forward));
  library.impl("group_norm_backward", TORCH_BOX(&group_norm_backward));
}

}  // namespace fastops
