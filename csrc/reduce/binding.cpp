#include "binding/call.h"
#include "reduce/reduce.h"

namespace fastops {
namespace {

// [outer, rows, cols] -> [outer, cols]
Tensor sum_middle(Tensor x, ScalarType dtype) {
  Call call("sum_middle", x);
  call.require(x.dim() == 3, "three dimensions");
  const DType accumulator = accumulator_of(dtype_of(x));
  call.require_accumulates_in(dtype_of(dtype), accumulator);
  Tensor out = call.empty({x.size(0), x.size(2)}, dtype_of(dtype));
  SumParams p{.in = call.contiguous(x, x.numel()),
              .out = call.buffer(out),
              .outer = x.size(0),
              .rows = x.size(1),
              .cols = x.size(2)};
  if (out.numel() == 0) return out;
  p.slices = sum_slices(call.gpu(), p);
  if (p.slices > 1) p.partial = call.workspace(p.slices * out.numel(), accumulator);
  sum(call.gpu(), p);
  return out;
}

}  // namespace

FASTOPS_KERNELS(library) { library.impl("sum_middle", TORCH_BOX(&sum_middle)); }

}  // namespace fastops
