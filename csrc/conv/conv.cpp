#include "conv/methods.h"

namespace fastops::conv {
namespace {

Launchers launchers_of(const Problem& p) {
  switch (p.method) {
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
  const auto is_one_row = [&](const Images& images) {
    return images.row_stride == p.cols.outputs * images.col_stride &&
           images.image_stride == p.rows.outputs * images.row_stride;
  };
  const int64_t pixels = int64_t{p.images} * p.rows.outputs * p.cols.outputs;
  if (is_pointwise(p.rows) && is_pointwise(p.cols) && is_one_row(p.x) && is_one_row(p.y) && pixels < 1 << 30) {
    p.images = p.rows.inputs = p.rows.outputs = 1;
    p.cols.inputs = p.cols.outputs = pixels;
  }
  return p;
}

}  // namespace

int64_t moment_parts(const Gpu& gpu, const Problem& p) { return launchers_of(p).moment_parts(gpu, flattened(p)); }

void correlate(const Gpu& gpu, const Problem& p) { launchers_of(p).correlate(gpu, flattened(p)); }

int weight_gradient_splits(const Gpu& gpu, const Problem& p) {
  return launchers_of(p).weight_gradient_splits(gpu, flattened(p));
}

void weight_gradient(const Gpu& gpu, const Problem& p, int splits) {
  launchers_of(p).weight_gradient(gpu, flattened(p), splits);
}

}  // namespace fastops::conv
