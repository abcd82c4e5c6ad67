// From tensors to Images.
#pragma once

#include "binding/call.h"
#include "conv/conv.h"

namespace fastops::conv {

// A view of a tensor as [images, groups, channels, planes, rows, cols]. Making one costs no call into torch.
struct View {
  Tensor tensor;
  Shape sizes, strides;

  // Of [images, groups * channels, planes, rows, cols], or of that without planes.
  static View of_images(const Tensor& tensor, int64_t groups = 1) { return of(tensor, 0, 1, groups); }

  // Of a weight, with its two kinds of channels exchanged.
  static View of_transposed_filters(const Tensor& weight, int64_t groups = 1) { return of(weight, 1, 0, groups); }

 private:
  static View of(const Tensor& tensor, int image, int channel, int64_t groups) {
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    const int64_t channels = sizes[channel] / groups, row = sizes.size() - 2;
    return {
        tensor,
        {sizes[image], groups, channels, row > 2 ? sizes[2] : 1, sizes[row], sizes[row + 1]},
        {strides[image], channels * strides[channel], strides[channel], strides[2], strides[row], strides[row + 1]}};
  }
};

// Dense, and channels-last with `pitch` places for the channels of a group.
inline Images dense_images(void* data, int64_t rows, int64_t cols, int64_t pitch, int64_t groups = 1,
                           int64_t planes = 1) {
  const int64_t row_stride = cols * groups * pitch;
  return {data, planes * rows * row_stride, row_stride, groups * pitch, pitch, rows * row_stride};
}

inline Tensor empty_images(const Call& call, const Shape& shape, DType dtype, bool channels_last) {
  if (!channels_last) return call.empty(shape, dtype);
  Shape strides(shape.size(), 1);
  int64_t stride = shape[1];
  for (int dim = shape.size() - 1; dim > 1; stride *= shape[dim--]) strides[dim] = stride;
  strides[0] = stride;
  return call.empty(shape, strides, dtype);
}

// A view as the kernels take it: in place if it is dense, channels-last and in whole vectors, or else in a temporary.
class Staged {
 public:
  // `dtype` is that of the layer, which decides the size of a vector.
  Staged(Call& call, View view, DType dtype) : call_(call), view_(std::move(view)), tensor_(view_.tensor) {
    const Shape& sizes = view_.sizes;
    const int64_t pitch = round_up(sizes[2], vector_of(dtype));
    images_ = dense_images(call.buffer(tensor_).data, sizes[4], sizes[5], pitch, sizes[1], sizes[3]);
    const Shape strides{images_.image_stride, images_.group_stride, 1,
                        images_.plane_stride, images_.row_stride,   images_.col_stride};
    is_padded_ = pitch != sizes[2];
    is_in_place_ = !is_padded_ && reinterpret_cast<uintptr_t>(images_.data) % 16 == 0;
    for (int dim = 0; dim < 6; ++dim) is_in_place_ &= sizes[dim] == 1 || view_.strides[dim] == strides[dim];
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

  // Gives each pixel these channels.
  void fill(const Tensor& channels) const {
    const int64_t step = channels.stride(0);
    call_.copy_into(tensor_in_groups(), view_of(channels, view_.sizes, {0, view_.sizes[2] * step, step, 0, 0, 0}));
  }

  Buffer buffer() const { return call_.buffer(tensor_); }

 private:
  int64_t size() const { return view_.sizes[0] * images_.image_stride; }
  Tensor original() const { return view_of(view_.tensor, view_.sizes, view_.strides); }
  Tensor tensor_in_groups() const { return is_in_place_ ? original() : tensor_; }

  Call& call_;
  View view_;
  Tensor tensor_;
  Images images_;
  bool is_padded_, is_in_place_;
};

}  // namespace fastops::conv
