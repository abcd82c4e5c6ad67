#include "binding/call.h"
#include "rope/rope.h"

namespace fastops {
namespace {

Tensor rotate(Tensor x, Tensor cos, Tensor sin, int64_t rotated_heads, bool interleaved, bool inverse) {
  Call call("rotate", x);
  call.require(x.dim() == 4 && cos.dim() == 3, "a 4-D input and 3-D tables");
  const int64_t length = x.size(1), pairs = cos.size(2);
  call.require((cos.size(0) == 1 || cos.size(0) == x.size(0)) && cos.size(1) == length && 2 * pairs <= x.size(3),
               "tables that fit the input");
  call.require(x.size(2) * x.size(3) <= INT32_MAX, "fewer than 2^31 elements per token");
  const DType accumulator = accumulator_of(dtype_of(x));
  Tensor y = call.empty(shape_of(x), dtype_of(x));
  rope(call.gpu(), {.x = call.buffer(x),
                    .y = call.buffer(y),
                    .x_strides = {x.stride(0), x.stride(1), x.stride(2), x.stride(3)},
                    .cos = call.side_operand(cos, cos.numel(), accumulator),
                    .sin = call.side_operand(sin, cos.numel(), accumulator),
                    .table_batch_stride = cos.size(0) == 1 ? 0 : length * pairs,
                    .batch = x.size(0),
                    .length = length,
                    .heads = static_cast<int>(x.size(2)),
                    .head_size = static_cast<int>(x.size(3)),
                    .pairs = static_cast<int>(pairs),
                    .rotated_heads = static_cast<int>(rotated_heads),
                    .interleaved = interleaved,
                    .inverse = inverse});
  return y;
}

}  // namespace

FASTOPS_KERNELS(library) { library.impl("rotate", TORCH_BOX(&rotate)); }

}  // namespace fastops
