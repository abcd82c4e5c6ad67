#include "binding/call.h"
#include "sparse/sparse.h"

namespace fastops::sparse {
namespace {

Csr matrix_of(Call& call, const Tensor& offsets, const Tensor& columns, const Tensor& values, const Tensor& dense) {
  const int64_t rows = offsets.numel() - 1, entries = values.numel();
  call.require(dense.dim() == 2 && rows >= (entries > 0), "a 2-D dense operand, and a row for every entry");
  call.require(larger(rows, dense.size(0)) <= INT32_MAX, "fewer than 2^31 rows and columns");
  return {.offsets = call.indices(offsets, rows + 1),
          .columns = call.indices(columns, entries),
          .values = call.contiguous(values, entries, dtype_of(dense)),
          .rows = rows,
          .cols = dense.size(0),
          .entries = entries};
}

Tensor product(Call& call, const Csr& matrix, Buffer dense, int64_t width) {
  Tensor out = call.empty({matrix.rows, width}, dense.dtype);
  const Buffer pieces = call.workspace(ceil_div(matrix.entries, kPieceLength) * width, accumulator_of(dense.dtype));
  multiply(call.gpu(), {.matrix = matrix, .dense = dense, .out = call.buffer(out), .pieces = pieces, .width = width});
  return out;
}

Entry* empty_list(Call& call, int64_t entries) {
  return call.workspace(entries * sizeof(Entry) / sizeof(int64_t), DType::i64).as<Entry>();
}

Csr transposed(Call& call, const Csr& matrix, Entry* list) {
  const Csr out{.offsets = call.workspace(matrix.cols + 1, DType::i64),
                .columns = call.workspace(matrix.entries, DType::i32),
                .values = call.workspace(matrix.entries, matrix.values.dtype),
                .rows = matrix.cols,
                .cols = matrix.rows,
                .entries = matrix.entries};
  int64_t* counts = call.workspace(count_slots(matrix.entries), DType::i64).as<int64_t>();
  transpose(call.gpu(), {.list = list, .spare = empty_list(call, matrix.entries), .counts = counts, .transposed = out});
  return out;
}

Tensor sparse_mm(Tensor offsets, Tensor columns, Tensor values, Tensor dense) {
  Call call("sparse_mm", dense);
  const Csr matrix = matrix_of(call, offsets, columns, values, dense);
  return product(call, matrix, call.contiguous(dense, dense.numel()), dense.size(1));
}

std::tuple<Tensor, Tensor> sparse_mm_backward(Tensor grad, Tensor offsets, Tensor columns, Tensor values, Tensor dense,
                                              bool wants_values, bool wants_dense) {
  Call call("sparse_mm_backward", dense);
  const Csr matrix = matrix_of(call, offsets, columns, values, dense);
  call.require(matrix.cols > 0 || matrix.entries == 0, "a column for every entry");
  const int64_t width = dense.size(1);
  const Buffer upstream = call.contiguous(grad, matrix.rows * width, dtype_of(dense));
  Entry* list = empty_list(call, matrix.entries);
  list_entries(call.gpu(), matrix, list);

  Tensor grad_values = call.empty_if(wants_values, {matrix.entries}, upstream.dtype);
  if (wants_values) {
    dots_at_entries(call.gpu(), {.list = list,
                                 .left = upstream,
                                 .right = call.contiguous(dense, dense.numel()),
                                 .out = call.buffer(grad_values),
                                 .entries = matrix.entries,
                                 .width = width});
  }
  return {grad_values, wants_dense ? product(call, transposed(call, matrix, list), upstream, width)
                                   : call.empty({0}, upstream.dtype)};
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("sparse_mm", TORCH_BOX(&sparse_mm));
  library.impl("sparse_mm_backward", TORCH_BOX(&sparse_mm_backward));
}

}  // namespace fastops::sparse
