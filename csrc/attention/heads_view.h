// Tensors as the attention's bindings see them.
#pragma once

#include <array>

#include "attention/attention.h"
#include "binding/call.h"

namespace fastops::attention {

using HeadsShape = std::array<int64_t, 4>;

// For any dtype, boolean too.
inline void* data_of(const Call& call, const Tensor& tensor) {
  call.require(call.holds(tensor), "all tensors on one device");
  return tensor.numel() ? const_cast<void*>(tensor.const_data_ptr()) : nullptr;
}

// Some heads of a tensor, as [batch, length, heads, head size]. Taking a part costs no view in torch.
struct HeadsView {
  Tensor tensor;
  char* data;
  HeadsShape sizes, strides;
  int64_t offset = 0;

  // With a `head_size`, the tensor may also be [batch, length, heads * head size].
  HeadsView(const Call& call, const Tensor& whole, int64_t head_size = 0)
      : tensor(whole), data(static_cast<char*>(data_of(call, whole))) {
    const Sizes shape = whole.sizes(), steps = whole.strides();
    if (shape.size() == 3 && head_size > 0 && shape[2] % head_size == 0) {
      sizes = {shape[0], shape[1], shape[2] / head_size, head_size};
      strides = {steps[0], steps[1], steps[2] * head_size, steps[2]};
      return;
    }
    call.require(shape.size() == 4, "tensors of [batch, length, heads, head size]");
    std::copy_n(shape.begin(), 4, sizes.begin()), std::copy_n(steps.begin(), 4, strides.begin());
  }

  HeadsView transposed_if(bool is_wanted) && {
    if (is_wanted) std::swap(sizes[1], sizes[2]), std::swap(strides[1], strides[2]);
    return std::move(*this);
  }

  // The query, key and value heads, which lie in turn.
  std::array<HeadsView, 3> unpack(const Call& call, int64_t kv_heads) const {
    const int64_t heads = sizes[2] - 2 * kv_heads;
    call.require(kv_heads > 0 && heads > 0, "heads for q, k and v");
    return {part(0, heads), part(heads, kv_heads), part(heads + kv_heads, kv_heads)};
  }

  bool is_empty() const { return std::count(sizes.begin(), sizes.end(), 0) > 0; }
  bool has_contiguous_rows() const { return strides[3] == 1 || sizes[3] == 1 || is_empty(); }

  HeadsView copy(Call& call) const { return {call, call.copy_of(view_of(tensor, sizes, strides, offset))}; }

  Heads heads() const { return {data, strides[0], strides[1], strides[2], static_cast<int>(sizes[3])}; }

 private:
  HeadsView part(int64_t first, int64_t count) const {
    HeadsView result = *this;
    result.sizes[2] = count, result.offset = first * strides[2];
    if (data) result.data += result.offset * size_of(dtype_of(tensor));
    return result;
  }
};

}  // namespace fastops::attention
