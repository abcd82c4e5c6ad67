// The three products of a layer, as Problems. What they allocate lives as long as the Call.
#pragma once

#include "conv/staged.h"

namespace fastops::conv {

// The layer's sizes, and the ways in which its operands are staged.
struct Layer {
  Call& call;
  Problem p;  // of fprop, without its operands
  Path path;  // the best that the GPU and the dtype allow

  bool is_depthwise() const { return p.method == Method::depthwise; }

  // TMA steps over at most 8 pixels, and has one dimension to spare, for groups or for planes. Each tap takes a whole
  // stage there, which a few channels would waste.
  Method method_for(const Problem& product) const {
    if (is_depthwise()) return Method::depthwise;
    if (path == Path::simt) return Method::simt;
    const bool suits_planes = product.groups == 1 && product.in_channels > 8;
    const bool fits_tma =
        larger(product.rows.stride, product.cols.stride) <= 8 && (!product.has_planes() || suits_planes);
    return path == Path::sm90 && fits_tma ? Method::sm90 : Method::sm80;
  }

  Staged images(const Tensor& tensor) const { return {call, View::of_images(tensor, p.groups), p.dtype}; }

  Staged filters(const Tensor& weight) const {
    return {call, is_depthwise() ? View::of_transposed_filters(weight) : View::of_images(weight), p.dtype};
  }

  // Runs wgrad(), and adds its splits into `out`.
  void sum_wgrad(Problem product, Buffer out) const {
    const int splits = wgrad_splits(call.gpu(), product);
    const int64_t count = splits * product.all_filters_size();
    const Buffer partial = call.workspace(count, accumulator_of(p.dtype));
    // The depthwise kernel leaves the padding of its channels unwritten, and the sum would read it.
    if (is_depthwise() && product.in_pitch() != product.in_channels) fill_with_zeros(call.gpu(), partial, count);
    product.w.data = partial.data;
    wgrad(call.gpu(), product, splits);
    sum_rows(call.gpu(), partial, splits, product.all_filters_size(), 1, out);
  }
};

// One way to compute a layer. `weight` has the layer's dtype, and `grad` is the output's gradient.
struct Passes {
  // Gives the problem without its y, bias and moments.
  Problem (*fprop_problem)(const Layer&, const Tensor& x, const Tensor& weight);
  // With a bias, this is the forward pass of a transposed convolution.
  void (*dgrad)(const Layer&, const Images& grad, const Tensor& weight, const MaybeTensor& bias, const Tensor& out);
  void (*wgrad)(const Layer&, const Images& grad, const Tensor& x, const Tensor& out);
};

Passes direct_passes();
Passes stem_passes();
bool is_stem(const Layer& layer);

}  // namespace fastops::conv
