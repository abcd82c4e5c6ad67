#include "binding/call.h"
#include "rope/rope.h"

namespace fastops {
namespace {

Tensor apply_rope(Tensor x, Tensor cos, Tensor sin, int64_t rotated_heads, bool interleaved, bool inverse) {
  Call call("rope", x);
  call.require(x.dim() == 4 && cos.dim() == 3, "a 4-D input and 3-D tables");
  const int64_t length = x.size(1), pairs = cos.size(2);
  call.require((cos.size(0) == 1 || cos.size(0) == x.size(0)) && cos.size(1) == length && 2 * pairs <= x.size(3),
               "tables that fit the input");
  call.require(x.size(2) * x.size(3) <= INT32_MAX, "fewer than 2^31 elements per token");
  const DType accumulator = accumulator_of(dtype_of(x));
  call.require(shape_of(sin) == shape_of(cos), "two tables of one shape");
  if (cos.stride(2) != 1 || strides_of(sin) != strides_of(cos)) cos = call.copy_of(cos), sin = call.copy_of(sin);
  for (const Tensor* table : {&cos, &sin}) call.require_accumulates_in(dtype_of(*table), accumulator);
  Tensor y = call.empty(shape_of(x), dtype_of(x));
  rope(call.gpu(), {.x = call.buffer(x),
                    .y = call.buffer(y),
                    .x_strides = {x.stride(0), x.stride(1), x.stride(2), x.stride(3)},
                    .cos = call.buffer(cos),
                    .sin = call.buffer(sin),
                    .table_strides = {cos.size(0) == 1 ? 0 : cos.stride(0), cos.stride(1)},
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

FASTOPS_KERNELS(library) { library.impl("rope", TORCH_BOX(&apply_rope)); }

}  // namespace fastops
