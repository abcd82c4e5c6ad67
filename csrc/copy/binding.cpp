#include "binding/call.h"
#include "copy/copy.h"

namespace fastops {
namespace {

void copy_into(Tensor out, Tensor source) {
  Call call("copy_into", out);
  const Shape shape = shape_of(out);
  copy(call.gpu(), shape, call.broadcast(out, shape), call.broadcast(source, shape));
}

Tensor convert(Tensor x, ScalarType dtype, bool contiguous) {
  Call call("convert", x);
  const Shape shape = shape_of(x);
  Tensor out = contiguous ? call.empty(shape, dtype_of(dtype)) : call.empty_like(x, dtype_of(dtype));
  copy(call.gpu(), shape, call.broadcast(out, shape), call.broadcast(x, shape));
  return out;
}

Tensor join_flattened(std::vector<Tensor> tensors, ScalarType dtype) {
  STD_TORCH_CHECK(!tensors.empty(), "fastops::join: expected at least one tensor");
  Call call("join", tensors[0]);
  const DType accumulator = accumulator_of(dtype_of(dtype));
  call.require_accumulates_in(dtype_of(dtype), accumulator);
  std::vector<Part> parts;
  int64_t total = 0;
  for (const Tensor& tensor : tensors) {
    parts.push_back({call.side_operand(tensor, tensor.numel(), accumulator), tensor.numel()});
    total += parts.back().size;
  }
  Tensor out = call.empty({total}, dtype_of(dtype));
  join(call.gpu(), call.buffer(out), parts);
  return out;
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("copy_into", TORCH_BOX(&copy_into));
  library.impl("convert", TORCH_BOX(&convert));
  library.impl("join", TORCH_BOX(&join_flattened));
}

}  // namespace fastops
