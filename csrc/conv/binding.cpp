// A convolution's forward and backward, each in one call. `padding` is (left, right, top, bottom).
#include "conv/layer.h"

namespace fastops::conv {
namespace {

constexpr int64_t kLargestCount = 1 << 30;

Axis axis_of(const Call& call, int64_t inputs, int64_t taps, int64_t stride, int64_t before, int64_t after,
             int64_t dilation) {
  for (int64_t count : {inputs, taps, stride, dilation, before + 1, after + 1}) {
    call.require(count > 0 && count <= kLargestCount, "sides, strides, dilations and paddings in range");
  }
  const int64_t padded = inputs + before + after, extent = (taps - 1) * dilation + 1;
  call.require(extent <= padded && padded < kLargestCount, "a padded side between the kernel's and 2^30");
  const int outputs = (padded - extent) / stride + 1;
  return {int(inputs), outputs, int(taps), int(stride), int(-before), taps == 1 ? 1 : int(dilation)};
}

Layer layer_of(Call& call, const Tensor& x, const Tensor& weight, const Shape& stride, const Shape& padding,
               const Shape& dilation, int64_t groups, bool allow_tf32) {
  call.require(x.dim() == 4 && weight.dim() == 4 && weight.numel() > 0, "a 4-D input and weight");
  call.require(stride.size() == 2 && padding.size() == 4 && dilation.size() == 2, "options for two sides");
  call.require(groups > 0 && weight.size(1) * groups == x.size(1) && weight.size(0) % groups == 0,
               "channels that agree");
  call.require(larger(larger(x.size(0), x.size(1)), weight.size(0)) < kLargestCount,
               "fewer than 2^30 images and channels");
  call.require(weight.size(2) * weight.size(3) * round_up(weight.size(1), 8) < kLargestCount,
               "filters of fewer than 2^30 values");
  const DType dtype = dtype_of(x);
  call.require_accumulates_in(dtype_of(weight), accumulator_of(dtype));

  Problem p{.dtype = dtype,
            .images = int(x.size(0)),
            .groups = int(groups),
            .in_channels = int(weight.size(1)),
            .out_channels = int(weight.size(0) / groups),
            .rows = axis_of(call, x.size(2), weight.size(2), stride[0], padding[2], padding[3], dilation[0]),
            .cols = axis_of(call, x.size(3), weight.size(3), stride[1], padding[0], padding[1], dilation[1])};
  if (groups > 1 && p.in_channels == 1 && p.out_channels == 1) {
    p.method = Method::depthwise, p.in_channels = p.out_channels = groups, p.groups = 1;
  }
  const Path fastest = size_of(dtype) == 2 ? Path::sm90 : dtype == DType::f32 && allow_tf32 ? Path::sm80 : Path::simt;
  Layer layer{call, p, smaller(best_path(call.gpu()), fastest)};
  layer.p.method = layer.method_for(p);
  return layer;
}

Passes passes_of(const Layer& layer) { return is_stem(layer) ? stem_passes() : direct_passes(); }

Shape output_shape(const Problem& p) { return {p.images, p.groups * p.out_channels, p.rows.outputs, p.cols.outputs}; }

Tensor empty_images(const Call& call, const Shape& shape, DType dtype, bool channels_last) {
  if (!channels_last) return call.empty(shape, dtype);
  return call.empty(shape, {shape[2] * shape[3] * shape[1], 1, shape[3] * shape[1], shape[1]}, dtype);
}

std::tuple<Tensor, Tensor, Tensor> convolve(Tensor x, Tensor weight, MaybeTensor bias, bool with_moments, Shape stride,
                                            Shape padding, Shape dilation, int64_t groups, bool channels_last,
                                            bool allow_tf32) {
  Call call("convolve", x);
  const Layer layer = layer_of(call, x, weight, stride, padding, dilation, groups, allow_tf32);
  call.require(!with_moments || !layer.is_depthwise(), "no moments of a depthwise convolution");
  const DType dtype = layer.p.dtype, accumulator = accumulator_of(dtype);
  const int64_t channels = weight.size(0);
  const bool rounds = dtype_of(weight) != dtype;
  Tensor y = empty_images(call, output_shape(layer.p), dtype, channels_last);
  Tensor rounded = rounds ? empty_images(call, shape_of(weight), dtype, true) : call.empty({0}, dtype);
  Tensor moments = call.empty({with_moments ? kMomentParts : 0, 3, channels}, accumulator);
  if (rounds) call.copy_into(rounded, weight);
  if (y.numel() == 0) {
    fill_with_zeros(call.gpu(), call.buffer(moments), moments.numel());
    return {y, rounded, moments};
  }

  Problem p = passes_of(layer).forward(layer, x, rounds ? rounded : weight);
  const Staged result = layer.images(y);
  p.y = result.for_writing();
  p.bias = call.side_operand(bias, channels, accumulator);
  const int64_t parts = with_moments ? moment_parts(call.gpu(), p) : 0;
  if (with_moments) p.moments = call.workspace(parts * 3 * channels, accumulator);
  correlate(call.gpu(), p);
  if (with_moments) merge_moments(call.gpu(), p.moments, parts, channels, call.buffer(moments));
  result.publish();
  return {y, rounded, moments};
}

// Adds up the pixels of a staged gradient: slices of them, then the slices.
void bias_gradient(const Layer& layer, const Images& grad, const Tensor& out) {
  constexpr int kFewestPixelsPerSlice = 4096;
  const Problem& p = layer.p;
  const Gpu& gpu = layer.call.gpu();
  const int64_t pixels = int64_t{p.images} * p.rows.outputs * p.cols.outputs, cols = grad.col_stride;
  const int64_t slices = smaller(ceil_div(pixels, kFewestPixelsPerSlice), 2 * gpu.multiprocessors);
  const Buffer partial = layer.call.workspace(slices * cols, accumulator_of(p.dtype));
  const Staged result = layer.images(view_of(out, {1, out.numel(), 1, 1}, {0, 1, 0, 0}));
  sum_rows(gpu, {grad.data, p.dtype}, pixels, cols, slices, partial);
  sum_rows(gpu, partial, slices, cols, 1, result.buffer());
  result.publish();
}

std::tuple<Tensor, Tensor, Tensor> convolve_backward(Tensor grad, Tensor x, Tensor weight, Tensor rounded, bool wants_x,
                                                     bool wants_weight, MaybeDType bias_dtype, Shape stride,
                                                     Shape padding, Shape dilation, int64_t groups, bool channels_last,
                                                     bool allow_tf32) {
  Call call("convolve_backward", grad);
  const Layer layer = layer_of(call, x, weight, stride, padding, dilation, groups, allow_tf32);
  const DType dtype = layer.p.dtype;
  const Tensor& multiplied = dtype_of(weight) == dtype ? weight : rounded;
  call.require(dtype_of(multiplied) == dtype && shape_of(multiplied) == shape_of(weight),
               "the rounded weight of forward");
  call.require(dtype_of(grad) == dtype && shape_of(grad) == output_shape(layer.p), "a gradient like the output");
  Tensor grad_x = wants_x ? empty_images(call, shape_of(x), dtype, channels_last) : call.empty({0}, dtype);
  Tensor grad_weight = wants_weight ? call.empty_like(weight, dtype_of(weight)) : call.empty({0}, dtype_of(weight));
  Tensor grad_bias = call.optional_output(bias_dtype, {weight.size(0)}, accumulator_of(dtype));

  if (grad.numel() == 0) {
    for (const Tensor& sum : {grad_weight, grad_bias}) fill_with_zeros(call.gpu(), call.buffer(sum), sum.numel());
  } else {
    const Images staged = layer.images(grad).for_reading();
    if (wants_x) passes_of(layer).input_gradient(layer, staged, multiplied, grad_x);
    if (wants_weight) passes_of(layer).weight_gradient(layer, staged, x, grad_weight);
    if (bias_dtype) bias_gradient(layer, staged, grad_bias);
  }
  return {grad_x, grad_weight, grad_bias};
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("convolve", TORCH_BOX(&convolve));
  library.impl("convolve_backward", TORCH_BOX(&convolve_backward));
}

}  // namespace fastops::conv
