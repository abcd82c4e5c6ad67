#include "binding/call.h"
#include "embedding/embedding.h"

namespace fastops {
namespace {

// The last two arguments concern only the gradient.
Tensor embedding(Tensor ids, Tensor table, int64_t, bool) {
  Call call("embedding", table);
  call.require(table.dim() == 2, "a 2-D table");
  Shape shape = shape_of(ids);
  shape.push_back(table.size(1));
  Tensor out = call.empty(shape, dtype_of(table));
  embedding_forward(call.gpu(), {.ids = call.indices(ids, ids.numel()),
                                 .table = call.buffer(table),
                                 .out = call.buffer(out),
                                 .row_stride = table.stride(0),
                                 .col_stride = table.stride(1),
                                 .tokens = ids.numel(),
                                 .vocabulary = table.size(0),
                                 .width = table.size(1)});
  return out;
}

void sum_by_id(Call& call, const Tensor& grad_table, const Tensor& grad_out, const Tensor& ids, int64_t padding_id,
               bool scale_by_frequency, bool accumulates) {
  const auto [tokens, width] = call.as_rows(grad_out);
  const int64_t vocabulary = grad_table.size(0);
  embedding_backward(call.gpu(),
                     {.ids = call.indices(ids, tokens),
                      .grad_out = call.contiguous(grad_out, tokens * width),
                      .grad_table = call.buffer(grad_table),
                      .keys = call.workspace(round_up(tokens, kSortedRun), DType::i64).as<uint64_t>(),
                      .stretch_sums = call.workspace(tokens / kLongStretch * width, accumulator_of(dtype_of(grad_out))),
                      .present = call.workspace(vocabulary, DType::i32).as<int32_t>(),
                      .tokens = tokens,
                      .vocabulary = vocabulary,
                      .width = width,
                      .padding_id = padding_id,
                      .scale_by_frequency = scale_by_frequency,
                      .accumulates = accumulates});
}

Tensor embedding_gradient(Tensor grad_out, Tensor ids, int64_t vocabulary, int64_t padding_id,
                          bool scale_by_frequency) {
  Call call("embedding_backward", grad_out);
  Tensor grad_table = call.empty({vocabulary, call.as_rows(grad_out).second}, dtype_of(grad_out));
  sum_by_id(call, grad_table, grad_out, ids, padding_id, scale_by_frequency, false);
  return grad_table;
}

void embedding_backward_accumulate(Tensor table, Tensor rows, Tensor ids, int64_t padding_id) {
  Call call("embedding_backward_accumulate", table);
  call.require(table.dim() == 2 && table.is_contiguous() && table.size(1) == call.as_rows(rows).second &&
                   dtype_of(table) == dtype_of(rows),
               "a contiguous 2-D table, and rows of its width and dtype");
  sum_by_id(call, table, rows, ids, padding_id, false, true);
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("embedding", TORCH_BOX(&embedding));
  library.impl("embedding_backward", TORCH_BOX(&embedding_gradient));
  library.impl("embedding_backward_accumulate", TORCH_BOX(&embedding_backward_accumulate));
}

}  // namespace fastops
