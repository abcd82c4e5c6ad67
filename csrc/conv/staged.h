// From tensors to Images.
#pragma once

#include "binding/call.h"
#include "conv/conv.h"

namespace fastops::conv {

// A view of a tensor as [images, groups, channels, rows, cols]. Making one costs no call into torch.
struct View {
  Tensor tensor;
  Shape sizes, strides;

  // Of [images, groups * channels, rows, cols].
  static View of_images(const Tensor& tensor, int64_t groups = 1) {
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    const int64_t channels = sizes[1] / groups;
    return {tensor,
            {sizes[0], groups, channels, sizes[2], sizes[3]},
            {strides[0], channels * strides[1], strides[1], strides[2], strides[3]}};
  }

  // Of a weight, with its two kinds of channels exchanged.
  static View of_transposed_filters(const Tensor& weight, int64_t groups = 1) {
    const auto sizes = weight.sizes(), strides = weight.strides();
    const int64_t filters = sizes[0] / groups;
    return {weight,
            {sizes[1], groups, filters, sizes[2], sizes[3]},
            {strides[1], filters * strides[0], strides[0], strides[2], strides[3]}};
  }
};

// Dense, and channels-last with `pitch` places for the channels of a group.
inline Images dense_images(void* data, int64_t rows, int64_t cols, int64_t pitch, int64_t groups = 1) {
  return {data, rows * cols * groups * pitch, cols * groups * pitch, groups * pitch, pitch};
}

// A view as the kernels take it: in place if it is dense, channels-last and in whole vectors, or else in a temporary.
class Staged {
 public:
  // `dtype` is that of the layer, which decides the size of a vector.
  Staged(Call& call, View view, DType dtype) : call_(call), view_(std::move(view)), tensor_(view_.tensor) {
    const Shape& sizes = view_.sizes;
    const int64_t pitch = round_up(sizes[2], vector_of(dtype));
    images_ = dense_images(call.buffer(tensor_).data, sizes[3], sizes[4], pitch, sizes[1]);
    const Shape strides{images_.image_stride, images_.group_stride, 1, images_.row_stride, images_.col_stride};
    is_padded_ = pitch != sizes[2];
    is_in_place_ = !is_padded_ && reinterpret_cast<uintptr_t>(images_.data) % 16 == 0;
    for (int dim = 0; dim < 5; ++dim) is_in_place_ &= sizes[dim] == 1 || view_.strides[dim] == strides[dim];
    if (is_in_place_) return;
    tensor_ = view_of(call.keep_alive(call.empty({size()}, dtype_of(tensor_))), sizes, strides);
    images_.data = buffer().data;
  }

  Images for_reading() const {
    if (is_padded_) clear();
    if (!is_in_place_) call_.copy_into(tensor_, original());
    return images_;
  }

  // Follow the writes with publish().
  Images for_writing() const { return images_; }

  void publish() const {
    if (!is_in_place_) call_.copy_into(original(), tensor_);
  }

  void clear() const { fill_with_zeros(call_.gpu(), buffer(), size()); }
  Buffer buffer() const { return call_.buffer(tensor_); }

 private:
  int64_t size() const { return view_.sizes[0] * images_.image_stride; }
  Tensor original() const { return view_of(view_.tensor, view_.sizes, view_.strides); }

  Call& call_;
  View view_;
  Tensor tensor_;
  Images images_;
  bool is_padded_, is_in_place_;
};

}  // namespace fastops::conv
