#include "binding/call.h"
#include "lora/lora.h"

namespace fastops::lora {
namespace {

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

Region all_of(const Call& call, const Tensor& matrix) {
  call.require(matrix.dim() == 2, "2-D adapters");
  return {matrix, 0, 0, matrix.size(0), matrix.size(1)};
}

Placement placement(const Call& call, const Region& out, const Region& source, double scale, int64_t row = 0,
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

using Tensors = std::vector<Tensor>;
using Integers = std::vector<int64_t>;

void require_one_each(const Call& call, const Tensors& a, const Tensors& b, const std::vector<double>& scales,
                      const Integers& first_rows, const Integers& first_ranks) {
  for (size_t count : {b.size(), scales.size(), first_rows.size(), first_ranks.size()})
    call.require(count == a.size(), "lists of one length");
}

std::tuple<Tensor, Tensor> lora_pack(Tensors a, Tensors b, std::vector<double> scales, Integers first_rows,
                                     Integers first_ranks, int64_t rows, int64_t rank, ScalarType dtype) {
  Call call("lora_pack", a.at(0));
  require_one_each(call, a, b, scales, first_rows, first_ranks);
  call.require(first_ranks[0] == 0, "a first adapter at rank 0");
  const int64_t width = all_of(call, a[0]).cols;
  const Tensor packed_a = call.empty({rank, width}, dtype_of(dtype)),
               packed_b = call.empty({rows, rank}, dtype_of(dtype));
  std::vector<Placement> placements;
  for (size_t i = 0; i < a.size(); ++i) {  // Each also writes the zeros up to the next.
    const int64_t first = first_ranks[i], span = (i + 1 < a.size() ? first_ranks[i + 1] : rank) - first;
    placements.push_back(placement(call, {packed_a, first, 0, span, width}, all_of(call, a[i]), 1));
    placements.push_back(
        placement(call, {packed_b, 0, first, rows, span}, all_of(call, b[i]), scales[i], first_rows[i]));
  }
  place(call.gpu(), placements);
  return {packed_a, packed_b};
}

Tensors lora_unpack(Tensors a, Tensors b, std::vector<double> scales, Integers first_rows, Integers first_ranks,
                    MaybeTensor grad_a, MaybeTensor grad_b) {
  Call call("lora_unpack", a.at(0));
  require_one_each(call, a, b, scales, first_rows, first_ranks);
  Tensors results;
  std::vector<Placement> placements;
  const auto cut = [&](const Tensor& like, const Tensor& total, int64_t row, int64_t col, double scale) {
    const Region out = all_of(call, results.emplace_back(call.empty(like.sizes(), dtype_of(like))));
    placements.push_back(placement(call, out, {total, row, col, out.rows, out.cols}, scale));
  };
  for (size_t i = 0; grad_a && i < a.size(); ++i) cut(a[i], *grad_a, first_ranks[i], 0, 1);
  for (size_t i = 0; grad_b && i < b.size(); ++i) cut(b[i], *grad_b, first_rows[i], first_ranks[i], scales[i]);
  place(call.gpu(), placements);
  return results;
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("lora_pack", TORCH_BOX(&lora_pack));
  library.impl("lora_unpack", TORCH_BOX(&lora_unpack));
}

}  // namespace fastops::lora
