// A layer with few input channels, by the rearrangements of stem.h.
#include "conv/layer.h"
#include "conv/stem.h"

namespace fastops::conv {
namespace {

StridedImages strided_images(const Call& call, const Tensor& tensor) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  const int row = sizes.size() - 2;
  return {call.buffer(tensor), int(sizes[0]), int(sizes[1]), int(sizes[row]), int(sizes[row + 1]),
          strides[0],          strides[1],    strides[row],  strides[row + 1]};
}

Images new_images(const Layer& layer, int64_t images, int rows, int cols, int pitch) {
  return dense_images(layer.call.workspace(images * rows * cols * pitch, layer.p.dtype).data, rows, cols, pitch);
}

int rows_per_cell(const Problem& p) { return smaller(p.rows.taps, kCellSize / p.in_channels); }

// The layer as a single column of taps over folded x, still without its filters.
Problem folded(const Layer& layer, const Tensor& x) {
  const Axis &rows = layer.p.rows, &cols = layer.p.cols;
  const int stacked = rows_per_cell(layer.p), taps = ceil_div(rows.taps, stacked);
  // A cell is needed only at the rows where some tap of some output starts.
  const int step = taps > 1 ? std::gcd(rows.stride, stacked) : rows.stride;

  Problem p = layer.p;
  p.in_channels = cols.taps * kCellSize;
  p.rows = {.outputs = rows.outputs, .taps = taps, .stride = rows.stride / step, .dilation = larger(stacked / step, 1)};
  p.rows.inputs = p.rows.at(rows.outputs - 1, taps - 1) + 1;
  p.cols = {.inputs = cols.outputs, .outputs = cols.outputs, .taps = 1};
  p.method = layer.method_for(p);

  const int cells_across = (cols.outputs - 1) * cols.stride + cols.taps;
  p.x = new_images(layer, p.images, p.rows.inputs, cells_across, kCellSize);
  p.x.col_stride *= cols.stride;
  fold(layer.call.gpu(), strided_images(layer.call, x), {rows.inputs, p.rows.inputs, stacked, step, rows.offset},
       {cols.inputs, cells_across, 1, 1, cols.offset}, p.x.data);
  return p;
}

Problem fprop_problem(const Layer& layer, const Tensor& x, const Tensor& weight) {
  const int height = layer.p.rows.taps, width = layer.p.cols.taps, stacked = rows_per_cell(layer.p);
  Problem p = folded(layer, x);
  p.w = new_images(layer, p.out_channels, p.rows.taps, 1, p.in_channels);
  fold(layer.call.gpu(), strided_images(layer.call, weight), {height, p.rows.taps, stacked, stacked}, {width, width, 1},
       p.w.data);
  return p;
}

void wgrad(const Layer& layer, const Images& grad, const Tensor& x, const Tensor& out) {
  Problem p = folded(layer, x);
  p.y = grad;
  const Buffer cells = layer.call.workspace(p.all_filters_size(), dtype_of(out));
  layer.sum_wgrad(p, cells);
  unfold(layer.call.gpu(), dense_images(cells.data, p.rows.taps, layer.p.cols.taps, kCellSize), rows_per_cell(layer.p),
         1, strided_images(layer.call, out));
}

// Blocks that span `strides` strides of the layer.
BlockSide block_side(const Axis& forward, int strides) {
  const int size = strides * forward.stride, padding = -forward.offset;
  // The first and last output that read block 0. The first numerator may be negative, and must round up.
  const int lead = padding - (forward.taps - 1);
  const int first = lead > 0 ? ceil_div(lead, forward.stride) : lead / forward.stride,
            last = (size - 1 + padding) / forward.stride;
  return {size, forward, {forward.outputs, ceil_div(forward.inputs, size), last - first + 1, strides, first}};
}

void dgrad(const Layer& layer, const Images& grad, const Tensor& weight, const MaybeTensor& bias, const Tensor& out) {
  constexpr int kTileChannels = 64, kLongestStride = 8;
  Problem p = layer.p;
  const int smallest = p.rows.stride * p.cols.stride * p.in_channels;
  const BlockSide rows = block_side(p.rows, 1),
                  cols = block_side(p.cols, std::clamp(kTileChannels / smallest, 1, kLongestStride));
  p.out_channels = rows.size * cols.size * p.in_channels, p.in_channels = layer.p.out_channels;
  p.rows = rows.backward, p.cols = cols.backward;
  p.method = layer.method_for(p);
  p.x = grad;
  if (bias) {  // once for each pixel of a block
    const Tensor repeated = view_of(*bias, {rows.size * cols.size, bias->numel()}, {0, bias->stride(0)});
    p.bias = layer.call.side_operand(repeated, p.out_channels, accumulator_of(p.dtype));
  }
  p.w = new_images(layer, p.out_channels, p.rows.taps, p.cols.taps, p.in_pitch());
  p.y = new_images(layer, p.images, p.rows.outputs, p.cols.outputs, round_up(p.out_channels, vector_of(p.dtype)));

  const Gpu& gpu = layer.call.gpu();
  spread_filters(gpu, strided_images(layer.call, weight), rows, cols, p.w.data);
  fprop(gpu, p);
  unfold(gpu, p.y, rows.size, cols.size, strided_images(layer.call, out));
}

}  // namespace

// Folding pays only if the taps leave no gaps.
bool is_stem(const Layer& layer) {
  const Problem& p = layer.p;
  const auto is_gapless = [](const Axis& axis) { return axis.dilation == 1 && axis.stride <= axis.taps; };
  return !layer.is_depthwise() && p.groups == 1 && p.merged == 1 && !p.has_planes() &&
         p.in_channels <= kMostStemChannels && is_gapless(p.rows) && is_gapless(p.cols);
}

Passes stem_passes() { return {fprop_problem, dgrad, wgrad}; }

}  // namespace fastops::conv
