#include "binding/call.h"
#include "dropout/dropout.h"

namespace fastops {
namespace {

Mask mask_of(Call& call, const Tensor& seed, double probability) {
  call.require(probability >= 0 && probability <= 1, "a probability from 0 to 1");
  return {call.contiguous(seed, 1, DType::i64).as<int64_t>(), probability};
}

Tensor dropout(Tensor x, Tensor seed, double probability) {
  Call call("dropout", x);
  Tensor y = call.empty(shape_of(x), dtype_of(x));
  drop_elements(call.gpu(), mask_of(call, seed, probability), call.buffer(y), call.contiguous(x, x.numel()), x.numel());
  return y;
}

// One decision for each index into the first two dimensions.
Tensor dropout2d(Tensor x, Tensor seed, double probability) {
  Call call("dropout2d", x);
  call.require(x.dim() >= 2, "at least two dimensions");
  const Shape shape = shape_of(x);
  Shape groups(shape.size(), 1);
  groups[0] = shape[0], groups[1] = shape[1];
  Tensor y = call.empty_like(x, dtype_of(x));
  const Tensor factors = call.empty(groups, accumulator_of(dtype_of(x)));
  drop_groups(call.gpu(), mask_of(call, seed, probability), shape, call.broadcast(y, shape), call.broadcast(x, shape),
              call.broadcast(factors, shape), factors.numel());
  return y;
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("dropout", TORCH_BOX(&dropout));
  library.impl("dropout2d", TORCH_BOX(&dropout2d));
}

}  // namespace fastops
