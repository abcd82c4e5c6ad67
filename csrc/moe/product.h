// From tensors to a GroupedProblem.
#pragma once

#include "gemm/product.h"
#include "moe/moe.h"

namespace fastops::moe {

using gemm::Matrix;

constexpr int64_t kLongestSide = 1 << 30;  // Rows and columns are counted in 32 bits, tiles past the end included.

inline const int* ints_of(Call& call, const MaybeTensor& tensor, int64_t count) {
  return call.contiguous(tensor, count, DType::i32).as<int>();
}

inline Groups groups_of(Call& call, const Tensor& ends, int64_t rows) {
  call.require(rows <= kLongestSide && ends.numel() <= kLongestSide, "at most 2^30 rows and groups");
  return {ints_of(call, ends, ends.numel()), int(ends.numel()), int(rows)};
}

// The tensor itself, or a copy whose rows can be read in whole vectors of 16 bytes.
inline Matrix aligned_matrix(Call& call, const Tensor& tensor) {
  call.require(tensor.dim() == 2, "a matrix");
  const Matrix matrix = Matrix::batched(call, tensor).with_addressable_rows(call);
  return matrix.strides[Matrix::kRows] > kLongestSide ? matrix.with_padded_rows(call) : matrix;
}

inline Rows rows_of(const Matrix& matrix) { return {matrix.buffer.data, matrix.strides[Matrix::kRows]}; }

// Every row is padded to 16 bytes, as those of torch's grouped product are, and the last one too.
inline Tensor padded_empty(const Call& call, Shape shape, DType dtype) {
  const Shape sizes = shape;
  shape.back() = round_up(shape.back(), 16 / size_of(dtype));
  const Tensor whole = call.empty(shape, dtype);
  return shape.back() == sizes.back() ? whole : view_of(whole, sizes, whole.strides());
}

// Of what padded_empty() made.
inline Rows rows_of(const Call& call, const MaybeTensor& tensor) {
  return tensor ? Rows{call.buffer(*tensor).data, tensor->stride(tensor->dim() - 2)} : Rows{};
}

// One grouped product: say where its result goes, then run it.
class GroupedProduct {
 public:
  // By rows, a is [rows, k] and b is [groups, k, n]. By depth they are [rows, m] and [rows, n]. With `tokens`, a has
  // any number of rows.
  GroupedProduct(Call& call, Grouping grouping, const Tensor& a, const Tensor& b, const Tensor& ends,
                 const MaybeTensor& tokens, bool allow_tf32)
      : call_(call) {
    const Matrix left = aligned_matrix(call, a);
    const int64_t rows = tokens ? tokens->numel() : left.rows();
    grouped.grouping = grouping, grouped.groups = groups_of(call, ends, rows),
    grouped.tokens = ints_of(call, tokens, rows);
    call.require(dtype_of(a) == dtype_of(b), "operands of one dtype");
    p.dtype = p.epilogue.dtype = dtype_of(a);
    grouping == Grouping::rows ? set_by_rows(left, b) : set_by_depth(left, aligned_matrix(call, b));
    call.require(larger(larger(p.m, p.n), p.k) <= kLongestSide, "sides of at most 2^30");
    path_ = gemm::path_for(call.gpu(), p, allow_tf32);
  }

  // [groups, n], or [n] for all alike.
  void set_bias(const MaybeTensor& bias) {
    if (!bias) return;
    const bool is_shared = bias->dim() == 1;
    const Buffer values =
        call_.side_operand(bias, (is_shared ? 1 : grouped.groups.count) * p.n, accumulator_of(p.dtype));
    p.epilogue.bias = {.values = values.data, .dtype = values.dtype};
    grouped.bias_stride = is_shared ? 0 : p.n;
  }

  Tensor new_output(DType dtype) {
    call_.require(dtype == p.dtype || dtype == accumulator_of(p.dtype), "an output in the operands' dtype or float32");
    const int64_t count = grouped.groups.count;
    const Shape shape = grouped.grouping == Grouping::rows ? Shape{p.m, p.n}
                        : grouped.transposes_output        ? Shape{count, p.n, p.m}
                                                           : Shape{count, p.m, p.n};
    const Tensor out = padded_empty(call_, shape, dtype);
    const Rows rows = rows_of(call_, out);
    p.epilogue.outputs[0] = rows.data, p.epilogue.stride = rows.stride, p.epilogue.dtype = dtype;
    return out;
  }

  // Gives the gate to the epilogue, if that can run it. Set the bias first.
  bool fuse(const Gate& gate) {
    // A tile of halves has a box of each, which a transposed B cannot be cut into.
    const bool has_halves = gate.pass == GatePass::forward && gate.layout == GateLayout::halves;
    if (path_ == Path::simt || size_of(p.dtype) != 2 || gate.width % 8 != 0) return false;
    if (gate.layout == GateLayout::none || (has_halves && p.b.transposed) || is_empty()) return false;
    grouped.gate = gate;
    if (!has_halves) return true;
    gemm::Bias& bias = p.epilogue.bias;
    p.n = gate.width, p.epilogue.chain.is_gated = true;
    p.b_up = p.b, p.b_up.data = static_cast<const f16*>(p.b.data) + p.n * p.b.outer_stride;
    if (bias) bias.up_values = static_cast<const char*>(bias.values) + p.n * size_of(bias.dtype);
    return true;
  }

  gemm::Plan plan() const { return make_plan(call_.gpu(), grouped, path_); }

  void run() {
    if (is_empty()) return;
    if (should_gather_first()) gather_first();
    const int64_t entries = schedule_size(grouped.grouping, grouped.groups);
    Span* schedule = call_.workspace(entries * sizeof(Span) / sizeof(int), DType::i32).as<Span>();
    make_schedule(call_.gpu(), grouped.grouping, grouped.groups, schedule);
    moe::run(call_.gpu(), grouped, plan(), schedule);
  }

  GroupedProblem grouped = {};
  gemm::Problem& p = grouped.p;

 private:
  bool is_empty() const { return grouped.groups.count == 0 || p.m == 0 || p.n == 0; }

  // Each column of tiles gathers A anew, and cp.async draws more power than TMA. With many of them, a copy repays.
  bool should_gather_first() const {
    const int64_t kFewestColumns = std::getenv("K_GATHER") ? std::atoi(std::getenv("K_GATHER")) : 4096;
    const int64_t columns = p.n * (p.epilogue.chain.is_gated ? 2 : 1);
    return grouped.tokens && path_ == Path::sm90 && size_of(p.dtype) == 2 && width_of_a() % 8 == 0 &&
           columns >= kFewestColumns;
  }

  int64_t width_of_a() const { return grouped.grouping == Grouping::rows ? p.k : p.m; }

  void gather_first() {
    int64_t& stride = grouped.grouping == Grouping::rows ? p.a.outer_stride : p.a.k_stride;
    const Buffer copy = call_.workspace(grouped.groups.rows * width_of_a(), p.dtype);
    combine(call_.gpu(), {.rows = {const_cast<void*>(p.a.data), stride},
                          .row_of_slot = grouped.tokens,
                          .out = copy,
                          .tokens = grouped.groups.rows,
                          .k = 1,
                          .width = width_of_a()});
    p.a.data = copy.data, stride = width_of_a(), grouped.tokens = nullptr;
  }

  // `matrix` is [m or n, k].
  static gemm::Operand operand(const Matrix& matrix, bool transposed) {
    const int64_t* strides = matrix.strides;
    return {matrix.buffer.data, strides[Matrix::kRows], strides[Matrix::kCols], {0, strides[1]}, transposed};
  }

  void set_by_rows(const Matrix& a, const Tensor& b) {
    call_.require(b.dim() == 3 && b.size(0) == grouped.groups.count && b.size(1) == a.cols(),
                  "a matrix for each group, with as many rows as a has columns");
    const Matrix given = Matrix::batched(call_, b);
    const bool transposed = !given.is_column_major();
    p.m = grouped.groups.rows, p.n = given.cols(), p.k = a.cols();
    p.a = operand(a, false);
    p.b = operand(transposed ? given.with_addressable_rows(call_).t() : given.t().with_addressable_rows(call_),
                  transposed);
  }

  void set_by_depth(const Matrix& a, const Matrix& b) {
    call_.require(b.rows() == grouped.groups.rows, "operands with as many rows");
    p.m = a.cols(), p.n = b.cols(), p.k = b.rows(), p.batch[1] = grouped.groups.count;
    p.a = operand(a.t(), true), p.b = operand(b.t(), true);
  }

  Call& call_;
  Path path_;
};

}  // namespace fastops::moe
