// A layer whose operands the kernels take as they are.
#include "conv/layer.h"

namespace fastops::conv {
namespace {

Problem fprop_problem(const Layer& layer, const Tensor& x, const Tensor& weight) {
  Problem p = layer.p;
  p.x = layer.images(x).for_reading();
  p.w = layer.filters(weight).for_reading();
  p.w.group_stride = p.out_channels * p.w.image_stride;
  return p;
}

// The inputs `first`, `first` + stride, ... all meet the same taps, so their gradient is an fprop of stride 1.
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

// Every `step`-th row, column and plane, from `first` on.
Images subsampled(Images images, DType dtype, const Pixel& first, const Pixel& step) {
  images.data = static_cast<char*>(images.data) + images.offset(first) * size_of(dtype);
  images.row_stride *= step.row, images.col_stride *= step.col, images.plane_stride *= step.plane;
  return images;
}

void dgrad(const Layer& layer, const Images& grad, const Tensor& weight, const MaybeTensor& bias, const Tensor& out) {
  const Axis &rows = layer.p.rows, &cols = layer.p.cols, &planes = layer.p.planes;
  Problem p = layer.p;
  std::swap(p.in_channels, p.out_channels);
  p.x = grad;
  p.bias = layer.call.side_operand(bias, out.size(1), accumulator_of(p.dtype));
  p.transposed_filters = p.method == Method::sm90 && size_of(p.dtype) == 2;
  const bool takes_weight = p.transposed_filters || layer.is_depthwise();
  const Staged filters =
      takes_weight ? layer.filters(weight) : Staged(layer.call, View::of_transposed_filters(weight, p.groups), p.dtype);
  Images all_taps = filters.for_reading();
  if (takes_weight) all_taps.group_stride = p.in_channels * all_taps.image_stride;

  const Staged result = layer.images(out);
  const std::vector<Phase> row_phases = phases_of(rows), col_phases = phases_of(cols), plane_phases = phases_of(planes);
  const auto has_gaps = [](const Axis& axis, size_t phases) { return int(phases) < smaller(axis.stride, axis.inputs); };
  if (has_gaps(rows, row_phases.size()) || has_gaps(cols, col_phases.size()) || has_gaps(planes, plane_phases.size()))
    bias ? result.fill(*bias) : result.clear();
  for (const Phase& plane : plane_phases) {
    for (const Phase& row : row_phases) {
      for (const Phase& col : col_phases) {
        p.rows = row.axis, p.cols = col.axis, p.planes = plane.axis;
        p.w = subsampled(all_taps, p.dtype, {0, row.first_tap, col.first_tap, plane.first_tap},
                         {1, row.tap_step, col.tap_step, plane.tap_step});
        p.y = subsampled(result.for_writing(), p.dtype, {0, row.first, col.first, plane.first},
                         {1, rows.stride, cols.stride, planes.stride});
        fprop(layer.call.gpu(), p);
      }
    }
  }
  result.publish();
}

void wgrad(const Layer& layer, const Images& grad, const Tensor& x, const Tensor& out) {
  Problem p = layer.p;
  p.x = layer.images(x).for_reading(), p.y = grad;
  const Staged result = layer.filters(out);
  layer.sum_wgrad(p, result.buffer());
  result.publish();
}

}  // namespace

Passes direct_passes() { return {fprop_problem, dgrad, wgrad}; }

}  // namespace fastops::conv
