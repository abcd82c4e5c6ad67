// A convolution's forward and backward, each in one call. A transposed one runs the same three products, with fprop and
// dgrad exchanged.
#include "conv/merged_groups.h"

namespace fastops::conv {
namespace {

constexpr int64_t kLargestCount = 1 << 30;

struct Options {
  Shape stride;
  Shape padding;  // before and after each side, from the last. What follows a side may be negative.
  Shape dilation;
  int64_t groups;
  bool transposed, allow_tf32;
};

Axis axis_of(const Call& call, const Tensor& x, const Tensor& weight, const Options& options, int dim) {
  const int from_last = x.dim() - 1 - dim;
  const int64_t given = x.size(dim), taps = weight.size(dim), stride = options.stride[dim - 2];
  const int64_t dilation = options.dilation[dim - 2];
  const int64_t before = options.padding[2 * from_last], after = options.padding[2 * from_last + 1];
  for (int64_t count : {given, taps, stride, dilation, before + 1, std::abs(after) + 1}) {
    call.require(count > 0 && count <= kLargestCount, "sides, strides, dilations and paddings in range");
  }
  const int64_t extent = (taps - 1) * dilation + 1;
  const int64_t padded = options.transposed ? (given - 1) * stride + extent : given + before + after;
  const int64_t inputs = padded - before - after;
  call.require(extent <= padded && inputs > 0 && larger(padded, inputs) < kLargestCount,
               "a padded side between the kernel's and 2^30");
  const int outputs = (padded - extent) / stride + 1;
  return {int(inputs), outputs, int(taps), int(stride), int(-before), taps == 1 ? 1 : int(dilation)};
}

Layer layer_of(Call& call, const Tensor& x, const Tensor& weight, const Options& options, bool may_merge = true) {
  const int dims = x.dim();
  const size_t sides = dims - 2;
  const int64_t groups = options.groups;
  call.require((dims == 4 || dims == 5) && weight.dim() == dims && weight.numel() > 0, "a 4-D or 5-D input and weight");
  call.require(
      options.stride.size() == sides && options.padding.size() == 2 * sides && options.dilation.size() == sides,
      "options for each side");
  call.require(groups > 0 && weight.size(0) % groups == 0 &&
                   x.size(1) == (options.transposed ? weight.size(0) : weight.size(1) * groups),
               "channels that agree");
  call.require(larger(larger(x.size(0), weight.size(0)), weight.size(1) * groups) < kLargestCount,
               "fewer than 2^30 images and channels");
  const DType dtype = dtype_of(x);
  call.require_accumulates_in(dtype_of(weight), accumulator_of(dtype));

  Problem p{.dtype = dtype,
            .images = int(x.size(0)),
            .groups = int(groups),
            .in_channels = int(weight.size(1)),
            .out_channels = int(weight.size(0) / groups),
            .rows = axis_of(call, x, weight, options, dims - 2),
            .cols = axis_of(call, x, weight, options, dims - 1)};
  if (dims == 5) p.planes = axis_of(call, x, weight, options, 2);
  if (groups > 1 && p.in_channels == 1 && p.out_channels == 1 && !p.has_planes()) {
    p.method = Method::depthwise, p.in_channels = p.out_channels = groups, p.groups = 1;
  }
  if (may_merge) p = with_merged_groups(p);
  const int64_t taps = weight.numel() / (weight.size(0) * weight.size(1));
  call.require(taps * round_up(int64_t{larger(p.in_channels, p.out_channels)}, 8) < kLargestCount,
               "filters of fewer than 2^30 values");
  const bool is_exact = dtype == DType::f64 || (dtype == DType::f32 && !options.allow_tf32);
  Layer layer{call, p, is_exact ? Path::simt : best_path(call.gpu())};
  layer.p.method = layer.method_for(p);
  return layer;
}

Passes passes_of(const Layer& layer) { return is_stem(layer) ? stem_passes() : direct_passes(); }

Shape output_shape(const Problem& p, const Tensor& x, bool transposed) {
  const auto side = [&](const Axis& axis) { return transposed ? axis.inputs : axis.outputs; };
  Shape shape{p.images, p.groups * (transposed ? p.in_channels : p.out_channels), side(p.rows), side(p.cols)};
  if (x.dim() == 5) shape.insert(shape.begin() + 2, side(p.planes));
  return shape;
}

void fprop_into(const Layer& layer, const Tensor& x, const Tensor& weight, const MaybeTensor& bias, const Tensor& y,
                const MaybeTensor& moments = {}) {
  Call& call = layer.call;
  const int64_t channels = y.size(1);
  const DType accumulator = accumulator_of(layer.p.dtype);
  Problem p = passes_of(layer).fprop_problem(layer, x, weight);
  const Staged result = layer.images(y);
  p.y = result.for_writing();
  p.bias = call.side_operand(bias, channels, accumulator);
  const int64_t parts = moments ? moment_parts(call.gpu(), p) : 0;
  if (moments) p.moments = call.workspace(parts * 3 * channels, accumulator);
  fprop(call.gpu(), p);
  if (moments) merge_moments(call.gpu(), p.moments, parts, channels, call.buffer(moments));
  result.publish();
}

std::tuple<Tensor, MaybeTensor, MaybeTensor> conv_forward(Tensor x, Tensor weight, MaybeTensor bias, bool with_moments,
                                                          Shape stride, Shape padding, Shape dilation, int64_t groups,
                                                          bool channels_last, bool transposed, bool allow_tf32) {
  Call call("conv_forward", x);
  // The moments are taken before a NaN that crossed merged groups is mended.
  const Options options{std::move(stride), std::move(padding), std::move(dilation), groups, transposed, allow_tf32};
  const Layer layer = layer_of(call, x, weight, options, !with_moments);
  call.require(!with_moments || !(layer.is_depthwise() || transposed), "no moments of a depthwise or transposed layer");
  const DType dtype = layer.p.dtype;
  Tensor y = empty_images(call, output_shape(layer.p, x, transposed), dtype, channels_last);
  call.require(!bias || (bias->dim() == 1 && bias->numel() == y.size(1)), "a bias for each channel");
  MaybeTensor cast_weight,
      moments = call.maybe_empty(with_moments, {kMomentParts, 3, y.size(1)}, accumulator_of(dtype));
  if (dtype_of(weight) != dtype) {
    cast_weight = empty_images(call, shape_of(weight), dtype, true);
    call.copy_into(*cast_weight, weight);
  }
  if (y.numel() == 0) {
    if (moments) fill_with_zeros(call.gpu(), call.buffer(moments), moments->numel());
    return {y, cast_weight, moments};
  }

  const Tensor filters = MergedFilters(layer, cast_weight ? *cast_weight : weight).for_reading();
  if (transposed) {
    passes_of(layer).dgrad(layer, layer.images(x).for_reading(), filters, bias, y);
  } else {
    fprop_into(layer, x, filters, bias, y, moments);
  }
  return {y, cast_weight, moments};
}

// Adds up the pixels of a staged gradient: slices of them, then the slices.
void bias_gradient(const Layer& layer, const Images& grad, int64_t pixels, const Tensor& out) {
  constexpr int kFewestPixelsPerSlice = 4096;
  const Gpu& gpu = layer.call.gpu();
  const int64_t cols = grad.col_stride;
  const int64_t slices = smaller(ceil_div(pixels, kFewestPixelsPerSlice), 2 * gpu.multiprocessors);
  const Buffer partial = layer.call.workspace(slices * cols, accumulator_of(layer.p.dtype));
  const Staged result = layer.images(view_of(out, {1, out.numel(), 1, 1}, {0, 1, 0, 0}));
  sum_rows(gpu, {grad.data, layer.p.dtype}, pixels, cols, slices, partial);
  sum_rows(gpu, partial, slices, cols, 1, result.buffer());
  result.publish();
}

// So that several passes do not each stage it.
Tensor in_channels_last(Call& call, const Tensor& images) {
  if (images.stride(1) == 1 || images.size(1) == 1) return images;
  const Tensor copy = call.keep_alive(empty_images(call, shape_of(images), dtype_of(images), true));
  call.copy_into(copy, images);
  return copy;
}

std::tuple<MaybeTensor, MaybeTensor, MaybeTensor> conv_backward(Tensor grad, Tensor x, Tensor weight,
                                                                MaybeTensor cast_weight, bool wants_x,
                                                                bool wants_weight, MaybeDType bias_dtype, Shape stride,
                                                                Shape padding, Shape dilation, int64_t groups,
                                                                bool channels_last, bool transposed, bool allow_tf32) {
  Call call("conv_backward", grad);
  const Options options{std::move(stride), std::move(padding), std::move(dilation), groups, transposed, allow_tf32};
  const Layer layer = layer_of(call, x, weight, options);
  const DType dtype = layer.p.dtype;
  const Tensor& multiplied = cast_weight ? *cast_weight : weight;
  call.require(dtype_of(multiplied) == dtype && shape_of(multiplied) == shape_of(weight), "the cast weight of forward");
  call.require(dtype_of(grad) == dtype && shape_of(grad) == output_shape(layer.p, x, transposed),
               "a gradient like the output");
  MaybeTensor grad_x, grad_weight;
  if (wants_x) grad_x = empty_images(call, shape_of(x), dtype, channels_last);
  if (wants_weight) grad_weight = call.empty_like(weight, dtype_of(weight));
  MaybeTensor grad_bias = call.maybe_output(bias_dtype, {grad.size(1)}, accumulator_of(dtype));
  if (grad.numel() == 0) {
    for (const MaybeTensor& sum : {grad_weight, grad_bias}) {
      if (sum) fill_with_zeros(call.gpu(), call.buffer(sum), sum->numel());
    }
    return {grad_x, grad_weight, grad_bias};
  }

  const Passes passes = passes_of(layer);
  if (transposed) grad = in_channels_last(call, grad);
  const Images staged = !transposed || bias_dtype ? layer.images(grad).for_reading() : Images{};
  if (wants_x) {
    const Tensor filters = MergedFilters(layer, multiplied).for_reading();
    transposed ? fprop_into(layer, grad, filters, {}, *grad_x) : passes.dgrad(layer, staged, filters, {}, *grad_x);
  }
  if (wants_weight) {
    const MergedFilters result(layer, *grad_weight);
    transposed ? passes.wgrad(layer, layer.images(x).for_reading(), grad, result.for_writing())
               : passes.wgrad(layer, staged, x, result.for_writing());
    result.publish();
  }
  if (bias_dtype) bias_gradient(layer, staged, grad.numel() / grad.size(1), *grad_bias);
  return {grad_x, grad_weight, grad_bias};
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("conv_forward", TORCH_BOX(&conv_forward));
  library.impl("conv_backward", TORCH_BOX(&conv_backward));
}

}  // namespace fastops::conv
