// Tensors of [batch, channels, ...], which lie in memory either channel by channel or with their channels innermost.
#pragma once

#include "binding/call.h"

namespace fastops {

// As torch judges it: images or volumes, perhaps with gaps, whose strides grow from channels to pixels to the batch.
inline bool has_channels_last(const Tensor& tensor) {
  const int dims = tensor.dim();
  if ((dims != 4 && dims != 5) || tensor.size(1) <= 1 || tensor.stride(1) == 0 || tensor.is_contiguous()) return false;
  int64_t stride = tensor.stride(1);
  for (int dim = dims - 1; dim >= 0; --dim) {
    if (dim == 1 || tensor.size(dim) <= 1) continue;
    if (tensor.stride(dim) < stride) return false;
    stride = tensor.stride(dim);
  }
  return true;
}

// A call whose results and operands all have one of the two orders. fastops/ops/core/channel_order.py mirrors it.
class ChannelCall : public Call {
 public:
  ChannelCall(const char* op, const Tensor& first, bool channels_last) : Call(op, first), channels_last(channels_last) {
    require(first.dim() >= 2, "a batch and a channel dimension");
  }

  // Follows the order of `first`, which need not be dense.
  ChannelCall(const char* op, const Tensor& first) : ChannelCall(op, first, has_channels_last(first)) {}

  Shape strides_for(const Shape& shape) const {
    Shape strides(shape.size(), 1);
    int64_t stride = channels_last ? shape[1] : 1;
    for (int dim = shape.size() - 1; dim >= 0; --dim) {
      if (dim != 1 || !channels_last) strides[dim] = stride, stride *= larger(shape[dim], 1);
    }
    return strides;
  }

  Tensor empty_in_order(const Shape& shape, DType dtype, bool wanted = true) const {
    return wanted ? empty(shape, strides_for(shape), dtype) : empty({0}, dtype);
  }

  bool is_in_order(const Tensor& tensor, const Shape& shape) const {
    require(shape_of(tensor) == shape, "operands of matching shapes");
    const Shape wanted = strides_for(shape);
    const auto strides = tensor.strides();
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      if (shape[dim] > 1 && strides[dim] != wanted[dim]) return tensor.numel() == 0;
    }
    return true;
  }

  // The memory of an input. One with other strides is copied, and the copy lives as long as this call.
  Buffer in_order(const MaybeTensor& tensor, const Shape& shape, DType dtype) {
    if (!tensor) return {};
    require(dtype_of(*tensor) == dtype, "operands of matching dtypes");
    if (is_in_order(*tensor, shape)) return buffer(*tensor);
    const Tensor copy = keep_alive(empty_in_order(shape, dtype));
    copy_into(copy, *tensor);
    return buffer(copy);
  }

  const bool channels_last;
};

}  // namespace fastops
