// A layer whose operands the kernels take as they are.
#include "conv/layer.h"

namespace fastops::conv {
namespace {

Problem forward(const Layer& layer, const Tensor& x, const Tensor& weight) {
  Problem p = layer.p;
  p.x = layer.images(x).for_reading();
  p.w = layer.filters(weight).for_reading();
  p.w.group_stride = p.out_channels * p.w.image_stride;
  return p;
}

// The inputs `first`, `first` + stride, ... all meet the same taps, so their gradient is a correlation of stride 1.
struct Phase {
  int first, first_tap, tap_step;
  Axis axis;
};

// Leaves out the phases that meet no tap.
std::vector<Phase> phases_of(const Axis& forward) {
  const int common = std::gcd(forward.stride, forward.dilation), tap_step = forward.stride / common;
  std::vector<Phase> phases;
  for (int tap = 0; tap < smaller(forward.taps, tap_step); ++tap) {
    const int reach = forward.at(0, tap), first = (reach % forward.stride + forward.stride) % forward.stride;
    if (first >= forward.inputs) continue;
    const Axis axis{.inputs = forward.outputs,
                    .outputs = ceil_div(forward.inputs - first, forward.stride),
                    .taps = ceil_div(forward.taps - tap, tap_step),
                    .offset = (first - reach) / forward.stride,
                    .dilation = -forward.dilation / common};
    phases.push_back({first, tap, tap_step, axis});
  }
  return phases;
}

// Every `row_step`-th row and `col_step`-th column, from `first` on.
Images subsampled(Images images, DType dtype, const Pixel& first, int row_step, int col_step) {
  images.data = static_cast<char*>(images.data) + images.offset(first) * size_of(dtype);
  images.row_stride *= row_step, images.col_stride *= col_step;
  return images;
}

void input_gradient(const Layer& layer, const Images& grad, const Tensor& weight, const Tensor& out) {
  const Axis &rows = layer.p.rows, &cols = layer.p.cols;
  Problem p = layer.p;
  std::swap(p.in_channels, p.out_channels);
  p.x = grad;
  p.transposed_filters = p.method == Method::sm90;
  const bool takes_weight = p.transposed_filters || layer.is_depthwise();
  const Staged filters =
      takes_weight ? layer.filters(weight) : Staged(layer.call, View::of_transposed_filters(weight, p.groups), p.dtype);
  const Images all_taps = filters.for_reading();

  const Staged result = layer.images(out);
  const std::vector<Phase> row_phases = phases_of(rows), col_phases = phases_of(cols);
  const auto has_gaps = [](const Axis& axis, size_t phases) { return int(phases) < smaller(axis.stride, axis.inputs); };
  if (has_gaps(rows, row_phases.size()) || has_gaps(cols, col_phases.size())) result.clear();
  for (const Phase& row : row_phases) {
    for (const Phase& col : col_phases) {
      p.rows = row.axis, p.cols = col.axis;
      p.w = subsampled(all_taps, p.dtype, {0, row.first_tap, col.first_tap}, row.tap_step, col.tap_step);
      p.y = subsampled(result.for_writing(), p.dtype, {0, row.first, col.first}, rows.stride, cols.stride);
      correlate(layer.call.gpu(), p);
    }
  }
  result.publish();
}

void filter_gradient(const Layer& layer, const Images& grad, const Tensor& x, const Tensor& out) {
  Problem p = layer.p;
  p.x = layer.images(x).for_reading(), p.y = grad;
  const Staged result = layer.filters(out);
  layer.sum_weight_gradient(p, result.buffer());
  result.publish();
}

}  // namespace

Passes direct_passes() { return {forward, input_gradient, filter_gradient}; }

}  // namespace fastops::conv
