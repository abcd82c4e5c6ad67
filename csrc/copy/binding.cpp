#include <utility>

#include "binding/call.h"
#include "copy/copy.h"

namespace fastops {
namespace {

void copy_into(Tensor out, Tensor source) {
  Call call("copy_into", out);
  const Shape shape = shape_of(out);
  copy(call.gpu(), shape, call.broadcast(out, shape), call.broadcast(source, shape));
}

Tensor cast(Tensor x, ScalarType dtype, bool contiguous) {
  Call call("cast", x);
  const Shape shape = shape_of(x);
  Tensor out = contiguous ? call.empty(shape, dtype_of(dtype)) : call.empty_like(x, dtype_of(dtype));
  copy(call.gpu(), shape, call.broadcast(out, shape), call.broadcast(x, shape));
  return out;
}

// The tensors, with no destinations yet.
std::vector<Part> parts_of(Call& call, const std::vector<Tensor>& tensors, DType dtype) {
  call.require_accumulates_in(dtype, accumulator_of(dtype));
  std::vector<Part> parts;
  parts.reserve(tensors.size());
  for (const Tensor& tensor : tensors) {
    const int64_t size = tensor.numel();
    parts.push_back({.source = call.side_operand(tensor, size, accumulator_of(dtype)), .size = size});
  }
  return parts;
}

std::vector<Tensor> cast_each(std::vector<Tensor> tensors, ScalarType dtype) {
  Call call("cast_each", tensors.at(0));
  std::vector<Part> parts = parts_of(call, tensors, dtype_of(dtype));
  std::vector<Tensor> results;
  results.reserve(tensors.size());
  for (size_t i = 0; i < parts.size(); ++i)
    parts[i].out = call.buffer(results.emplace_back(call.empty(tensors[i].sizes(), dtype_of(dtype)))).data;
  copy_parts(call.gpu(), dtype_of(dtype), parts);
  return results;
}

Tensor cat(std::vector<Tensor> tensors, ScalarType dtype) {
  Call call("cat", tensors.at(0));
  std::vector<Part> parts = parts_of(call, tensors, dtype_of(dtype));
  Shape shape = shape_of(tensors[0]);
  call.require(!shape.empty(), "at least one dimension");
  shape[0] = 0;
  for (const Tensor& tensor : tensors) {
    call.require(tensor.dim() > 0 && tensor.sizes().slice(1).equals(Sizes(shape).slice(1)), "shapes that agree");
    shape[0] += tensor.size(0);
  }
  Tensor out = call.empty(shape, dtype_of(dtype));
  char* next = call.buffer(out).as<char>();
  for (Part& part : parts) part.out = std::exchange(next, next + part.size * size_of(dtype_of(dtype)));
  copy_parts(call.gpu(), dtype_of(dtype), parts);
  return out;
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("copy_into", TORCH_BOX(&copy_into));
  library.impl("cast", TORCH_BOX(&cast));
  library.impl("cast_each", TORCH_BOX(&cast_each));
  library.impl("cat", TORCH_BOX(&cat));
}

}  // namespace fastops
