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

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("copy_into", TORCH_BOX(&copy_into));
  library.impl("convert", TORCH_BOX(&convert));
}

}  // namespace fastops
