// What the family's bindings share: the test of the card, and e4m3 tensors.
#pragma once

#include "float8/quantize.h"
#include "gemm/product.h"

namespace fastops::float8 {

class Float8Call : public Call {
 public:
  Float8Call(const char* op, const Tensor& first) : Call(op, first) {
    const int capability = gpu().capability;
    if (capability >= 89) return;
    throw std::runtime_error("fastops: FP8 needs a GPU of compute capability 8.9 or later, and this one has " +
                             std::to_string(capability / 10) + "." + std::to_string(capability % 10));
  }

  // Contiguous, with the last dimension padded.
  Tensor empty_values(Shape shape) const {
    shape.back() = round_up(shape.back(), kDepth);
    Shape strides(shape.size(), 1);
    for (int dim = shape.size() - 1; dim > 0; --dim) strides[dim - 1] = strides[dim] * larger(shape[dim], 1);
    return allocate(shape.size(), shape.data(), strides.data(), aoti_torch_dtype_float8_e4m3fn());
  }

  uint8_t* bytes_of(const Tensor& values) const {
    require(holds(values) && values.scalar_type() == ScalarType::Float8_e4m3fn, "float8_e4m3fn values on one device");
    return values.numel() ? static_cast<uint8_t*>(const_cast<void*>(values.const_data_ptr())) : nullptr;
  }

  // The values as rows of 16-bit elements. Autograd's hooks may give a saved matrix back in another layout.
  gemm::Matrix in_pairs(Tensor values, DType dtype) {
    const auto [rows, cols] = as_rows(values);
    require(cols % kDepth == 0, "values whose rows are padded as float8_quantize pads them");
    if (!values.is_contiguous() || reinterpret_cast<uintptr_t>(bytes_of(values)) % 16 != 0) {
      require(values.dim() == 2, "values that are a matrix, or contiguous and aligned");
      const Tensor copy = keep_alive(empty_values({rows, cols}));
      gather_bytes(gpu(), bytes_of(copy), bytes_of(values), rows, cols, values.stride(0), values.stride(1));
      values = copy;
    }
    return {values, {bytes_of(values), dtype}, {1, 1, rows, cols / 2}, {0, 0, cols / 2, 1}};
  }
};

}  // namespace fastops::float8
