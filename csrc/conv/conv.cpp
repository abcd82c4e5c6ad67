#include "conv/methods.h"

namespace fastops::conv {
namespace {

Launchers launchers_of(Method method) {
  switch (method) {
    case Method::simt: return simt_launchers();
    case Method::sm80: return sm80_launchers();
    case Method::sm90: return sm90_launchers();
    default: return depthwise_launchers();
  }
}

// Where each pixel reads only itself, all the images are one long row, which patches cover without waste.
Problem flattened(Problem p) {
  const auto is_pointwise = [](const Axis& axis) {
    return axis.taps == 1 && axis.stride == 1 && axis.offset == 0 && axis.inputs == axis.outputs;
  };
  const auto is_one_stack = [&](const Images& images) {
    return images.image_stride == p.planes.outputs * images.plane_stride;
  };
  // Planes that do not meet are images.
  if (p.has_planes() && is_pointwise(p.planes) && is_one_stack(p.x) && is_one_stack(p.y) &&
      int64_t{p.images} * p.planes.outputs < 1 << 30) {
    p.images *= p.planes.outputs, p.planes = {1, 1, 1};
    p.x.image_stride = p.x.plane_stride, p.y.image_stride = p.y.plane_stride;
  }
  const auto is_one_row = [&](const Images& images) {
    return images.row_stride == p.cols.outputs * images.col_stride &&
           images.image_stride == p.rows.outputs * images.row_stride;
  };
  const int64_t pixels = int64_t{p.images} * p.rows.outputs * p.cols.outputs;
  if (!p.has_planes() && is_pointwise(p.rows) && is_pointwise(p.cols) && is_one_row(p.x) && is_one_row(p.y) &&
      pixels < 1 << 30) {
    p.images = p.rows.inputs = p.rows.outputs = 1;
    p.cols.inputs = p.cols.outputs = pixels;
  }
  return p;
}

}  // namespace

int64_t moment_parts(const Gpu& gpu, const Problem& p) {
  return launchers_of(p.method).moment_parts(gpu, flattened(p));
}

void fprop(const Gpu& gpu, const Problem& p) {
  launchers_of(p.method).fprop(gpu, flattened(p));
  if (p.merged > 1) recompute_nans(gpu, flattened(p));
}

int wgrad_splits(const Gpu& gpu, const Problem& p) { return launchers_of(p.method).wgrad_splits(gpu, flattened(p)); }

void wgrad(const Gpu& gpu, const Problem& p, int splits) { launchers_of(p.method).wgrad(gpu, flattened(p), splits); }

}  // namespace fastops::conv
