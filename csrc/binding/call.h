// What every binding shares: the device scope, checks, allocation, and the step from tensors to plain structs.
//
// Users' arguments are validated in Python, the same on every device. The checks here guard memory against a wrong
// direct call to torch.ops.fastops.
#pragma once

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "binding/device.h"
#include "common/integer.h"
#include "common/strided.h"

namespace fastops {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;
using MaybeDType = std::optional<ScalarType>;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;  // A view, so that passing one allocates nothing.

inline DType dtype_of(ScalarType type) {
  switch (type) {
    case ScalarType::Half: return DType::f16;
    case ScalarType::BFloat16: return DType::bf16;
    case ScalarType::Float: return DType::f32;
    case ScalarType::Double: return DType::f64;
    case ScalarType::Int: return DType::i32;
    case ScalarType::Long: return DType::i64;
    default: throw std::invalid_argument("fastops: no kernel takes this dtype");
  }
}

inline DType dtype_of(const Tensor& tensor) { return dtype_of(tensor.scalar_type()); }

inline Shape shape_of(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  return Shape(sizes.begin(), sizes.end());
}

inline Shape strides_of(const Tensor& tensor) {
  const auto strides = tensor.strides();
  return Shape(strides.begin(), strides.end());
}

// Whether the elements fill a range of memory, in whatever order.
inline bool is_dense(const Tensor& tensor) {
  if (tensor.is_contiguous()) return true;
  std::vector<std::pair<int64_t, int64_t>> dims;
  for (int dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) != 1) dims.emplace_back(tensor.stride(dim), tensor.size(dim));
  }
  std::sort(dims.begin(), dims.end());
  int64_t expected = 1;
  for (const auto& [stride, size] : dims) {
    if (stride != expected) return false;
    expected *= size;
  }
  return true;
}

// Another view of the same memory, starting `offset` elements further on.
inline Tensor view_of(const Tensor& tensor, Sizes shape, Sizes strides, int64_t offset = 0) {
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(
      aoti_torch__reinterpret_tensor(tensor.get(), shape.size(), shape.data(), strides.data(), offset, &handle));
  return Tensor(handle);
}

// One call of one op.
class Call : public DeviceScope {
 public:
  Call(const char* op, const Tensor& first) : DeviceScope(first), op_(op) {}

  void require(bool condition, const char* expectation) const {
    if (!condition) throw std::invalid_argument(std::string("fastops::") + op_ + ": expected " + expectation);
  }

  Tensor empty(Sizes shape, Sizes strides, DType dtype) const {
    static const int32_t codes[] = {aoti_torch_dtype_float16(), aoti_torch_dtype_bfloat16(), aoti_torch_dtype_float32(),
                                    aoti_torch_dtype_float64(), aoti_torch_dtype_int32(),    aoti_torch_dtype_int64()};
    return allocate(shape.size(), shape.data(), strides.data(), codes[static_cast<int>(dtype)]);
  }

  Tensor empty(Sizes shape, DType dtype) const {
    int64_t strides[kMostDims], stride = 1;
    require(shape.size() <= kMostDims, "at most 64 dimensions");
    for (int dim = shape.size() - 1; dim >= 0; stride *= larger(shape[dim--], 1)) strides[dim] = stride;
    return empty(shape, {strides, shape.size()}, dtype);
  }

  // For a `Tensor?` result.
  MaybeTensor maybe_empty(bool wanted, Sizes shape, DType dtype) const {
    return wanted ? MaybeTensor(empty(shape, dtype)) : std::nullopt;
  }

  // A result that the caller asks for by naming its dtype.
  MaybeTensor maybe_output(MaybeDType dtype, Sizes shape, DType accumulator) const {
    if (!dtype) return std::nullopt;
    require_accumulates_in(dtype_of(*dtype), accumulator);
    return empty(shape, dtype_of(*dtype));
  }

  // For a `Tensor` result that may not be wanted, and then has no elements.
  Tensor empty_if(bool wanted, Sizes shape, DType dtype) const {
    return wanted ? empty(shape, dtype) : empty({0}, dtype);
  }

  Tensor optional_output(MaybeDType dtype, Sizes shape, DType accumulator) const {
    if (dtype) require_accumulates_in(dtype_of(*dtype), accumulator);
    return empty_if(dtype.has_value(), shape, dtype ? dtype_of(*dtype) : DType::f32);
  }

  // Keeps the strides of a permuted dense tensor, such as a channels-last one; otherwise contiguous.
  Tensor empty_like(const Tensor& tensor, DType dtype) const {
    return tensor.is_contiguous() || !is_dense(tensor) ? empty(tensor.sizes(), dtype)
                                                       : empty(tensor.sizes(), tensor.strides(), dtype);
  }

  // The number of rows along the last dimension, and their length.
  std::pair<int64_t, int64_t> as_rows(const Tensor& tensor) const {
    require(tensor.dim() > 0, "at least one dimension");
    const auto sizes = tensor.sizes();
    return {std::accumulate(sizes.begin(), sizes.end() - 1, int64_t{1}, std::multiplies()), sizes.back()};
  }

  Buffer buffer(const Tensor& tensor) const {
    require(holds(tensor), "all tensors on one device");
    return {tensor.numel() ? const_cast<void*>(tensor.const_data_ptr()) : nullptr, dtype_of(tensor)};
  }

  Buffer buffer(const MaybeTensor& tensor) const { return tensor ? buffer(*tensor) : Buffer{}; }

  // The memory of a contiguous input with `count` elements. A strided input is copied, and the copy lives as long as
  // this call.
  Buffer contiguous(const MaybeTensor& tensor, int64_t count) {
    if (!tensor) return {};
    require(tensor->numel() == count, "operands of matching sizes");
    return buffer(tensor->is_contiguous() ? *tensor : copy_of(*tensor));
  }

  // Contiguous and aligned, and alive as long as this call.
  Tensor copy_of(const Tensor& tensor) {
    const Tensor copy = keep_alive(empty(tensor.sizes(), dtype_of(tensor)));
    copy_into(copy, tensor);
    return copy;
  }

  Buffer contiguous(const MaybeTensor& tensor, int64_t count, DType dtype) {
    require(!tensor || dtype_of(*tensor) == dtype, "operands of matching dtypes");
    return contiguous(tensor, count);
  }

  // For an operand that a kernel reads by its run-time dtype, and computes on in `accumulator`.
  Buffer side_operand(const MaybeTensor& tensor, int64_t count, DType accumulator) {
    if (tensor) require_accumulates_in(dtype_of(*tensor), accumulator);
    return contiguous(tensor, count);
  }

  Buffer indices(const Tensor& tensor, int64_t count) {
    require(dtype_of(tensor) >= DType::i32, "int32 or int64 indices");
    return contiguous(tensor, count);
  }

  void require_accumulates_in(DType dtype, DType accumulator) const {
    require(dtype <= DType::f64 && accumulator_of(dtype) == accumulator, "float64 everywhere or nowhere");
  }

  Strided broadcast(const Tensor& tensor, const Shape& shape) const {
    const int missing = shape.size() - tensor.dim();
    require(missing >= 0, "shapes that broadcast");
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    Strided result{buffer(tensor), Shape(shape.size(), 0)};
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      require(sizes[dim] == shape[missing + dim] || sizes[dim] == 1, "shapes that broadcast");
      if (sizes[dim] != 1) result.strides[missing + dim] = strides[dim];
    }
    return result;
  }

  // Memory that lives as long as this call. The caching allocator keeps it safe for the stream's kernels.
  Tensor keep_alive(Tensor tensor) { return temporaries_.emplace_back(std::move(tensor)); }

  Buffer workspace(int64_t count, DType dtype) { return buffer(keep_alive(empty({count}, dtype))); }

  // Runs the copy family's kernel, so that no other family needs one of its own.
  static void copy_into(const Tensor& out, const Tensor& source) {
    StableIValue stack[] = {torch::stable::detail::from(out), torch::stable::detail::from(source)};
    TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("fastops::copy_into", "", stack, TORCH_ABI_VERSION));
  }

 private:
  static constexpr size_t kMostDims = 64;

  const char* op_;
  std::vector<Tensor> temporaries_;
};

}  // namespace fastops
