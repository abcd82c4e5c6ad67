// Parts of matrices, as the bindings give them to place().
#pragma once

#include "binding/call.h"
#include "lora/lora.h"

namespace fastops::lora {

using Tensors = std::vector<Tensor>;
using Integers = std::vector<int64_t>;

// Some rows and columns of a matrix.
struct Region {
  const Tensor& matrix;
  int64_t first_row, first_col, rows, cols;

  Buffer start(const Call& call) const {
    call.require(matrix.dim() == 2 && smaller(smaller(first_row, first_col), smaller(rows, cols)) >= 0 &&
                     first_row + rows <= matrix.size(0) && first_col + cols <= matrix.size(1) &&
                     larger(rows, cols) < INT32_MAX - 8,
                 "adapters that lie within their matrices");
    const Buffer whole = call.buffer(matrix);
    const int64_t offset = first_row * matrix.stride(0) + first_col * matrix.stride(1);
    return {whole.as<char>() + offset * size_of(whole.dtype), whole.dtype};
  }
};

inline Region all_of(const Call& call, const Tensor& matrix) {
  call.require(matrix.dim() == 2, "2-D adapters");
  return {matrix, 0, 0, matrix.size(0), matrix.size(1)};
}

inline Placement placement(const Call& call, const Region& out, const Region& source, double scale, int64_t row = 0,
                           int64_t col = 0) {
  call.require(row >= 0 && col >= 0 && row + source.rows <= out.rows && col + source.cols <= out.cols,
               "adapters that do not overlap");
  call.require_accumulates_in(dtype_of(source.matrix), accumulator_of(dtype_of(out.matrix)));
  return {.out = out.start(call),
          .source = source.start(call),
          .out_stride = out.matrix.stride(0),
          .source_strides = {source.matrix.stride(0), source.matrix.stride(1)},
          .rows = int(out.rows),
          .cols = int(out.cols),
          .first_row = int(row),
          .first_col = int(col),
          .source_rows = int(source.rows),
          .source_cols = int(source.cols),
          .scale = scale};
}

inline void require_one_each(const Call& call, std::initializer_list<size_t> counts) {
  call.require(std::min(counts) == std::max(counts) && std::min(counts) > 0, "lists of one length");
}

}  // namespace fastops::lora
