// From tensors to the Rope step.
#pragma once

#include "gemm/product.h"

namespace fastops::gemm {

// For x of [batch, length, width], and `cols` columns of the result.
inline Rope rope_step(Call& call, const Tensor& x, int64_t cols, Tensor cos, Tensor sin, int64_t heads,
                      int64_t head_size, bool interleaved) {
  call.require(x.dim() == 3 && cos.dim() == 3, "a 3-D input and 3-D tables");
  call.require(larger(x.size(0) * x.size(1), larger(cols, head_size)) <= INT32_MAX, "under 2^31 tokens and columns");
  call.require(head_size > 0 && cols % head_size == 0, "a weight of whole heads");
  call.require(heads >= 0 && heads <= cols / head_size, "no more rotated heads than the weight has");
  call.require(sin.sizes().equals(cos.sizes()), "two tables of one shape");
  const int64_t samples = cos.size(0), length = x.size(1), pairs = cos.size(2);
  call.require((samples == 1 || samples == x.size(0)) && cos.size(1) == length && 2 * pairs <= head_size,
               "tables that fit the input");
  const DType accumulator = accumulator_of(dtype_of(x));
  if (cos.stride(2) != 1 || !sin.strides().equals(cos.strides()) || dtype_of(sin) != dtype_of(cos))
    cos = widened(call, cos, accumulator), sin = widened(call, sin, accumulator);
  call.require_accumulates_in(dtype_of(cos), accumulator);
  return {.cos = call.buffer(cos).data,
          .sin = call.buffer(sin).data,
          .sample_stride = samples == 1 ? 0 : cos.stride(0),
          .position_stride = length == 1 ? 0 : cos.stride(1),
          .by_length = Divider(length),
          .head_size = int(head_size),
          .pairs = int(pairs),
          .rotated_cols = int(heads * head_size),
          .table_dtype = dtype_of(cos),
          .interleaved = interleaved};
}

}  // namespace fastops::gemm
