#include "binding/call.h"
#include "softmax/softmax.h"

namespace fastops {
namespace {

Tensor softmax(Tensor x, bool log, ScalarType out_dtype) {
  Call call("softmax", x);
  const auto [rows, cols] = call.as_rows(x);
  Tensor y = call.optional_output(out_dtype, shape_of(x), accumulator_of(dtype_of(x)));
  if (x.numel() > 0) softmax_forward(call.gpu(), {call.contiguous(x, x.numel()), call.buffer(y), rows, cols, log});
  return y;
}

Tensor softmax_gradient(Tensor grad_y, Tensor y, bool log, ScalarType x_dtype) {
  Call call("softmax_backward", y);
  const auto [rows, cols] = call.as_rows(y);
  Tensor grad_x = call.optional_output(x_dtype, shape_of(y), accumulator_of(dtype_of(y)));
  if (y.numel() == 0) return grad_x;
  softmax_backward(call.gpu(), {call.contiguous(grad_y, y.numel(), dtype_of(y)), call.contiguous(y, y.numel()),
                                call.buffer(grad_x), rows, cols, log});
  return grad_x;
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("softmax", TORCH_BOX(&softmax));
  library.impl("softmax_backward", TORCH_BOX(&softmax_gradient));
}

}  // namespace fastops
