// From tensors to a Problem: what the family's bindings share.
#pragma once

#include "binding/call.h"
#include "gemm/planning.h"

namespace fastops::gemm {

// A view of a tensor as [batch, batch, rows, cols]. It asks torch for the memory once, since each question is a call.
struct Matrix {
  static constexpr int kRows = 2, kCols = 3;
  Tensor tensor;
  Buffer buffer;  // null if there are no elements
  int64_t sizes[4], strides[4];

  // The last two dimensions, after at most two of batch.
  static Matrix batched(const Call& call, const Tensor& tensor) {
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    call.require(sizes.size() >= 2 && sizes.size() <= 4, "two to four dimensions");
    Matrix matrix{tensor, call.buffer(tensor), {1, 1}, {0, 0}};
    std::copy_backward(sizes.begin(), sizes.end(), matrix.sizes + 4);
    std::copy_backward(strides.begin(), strides.end(), matrix.strides + 4);
    return matrix;
  }

  // Every dimension but the last, as rows. If one stride cannot walk them, the tensor is copied.
  static Matrix flattened(Call& call, const Tensor& tensor) {
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    call.require(!sizes.empty(), "at least one dimension");
    int64_t rows = 1, row_stride = 0;
    for (int dim = sizes.size() - 2; dim >= 0; rows *= sizes[dim--]) {
      if (rows == 1) row_stride = strides[dim];
      if (sizes[dim] == 1 || strides[dim] == rows * row_stride || tensor.numel() == 0) continue;
      return flattened(call, call.copy_of(tensor));
    }
    return {tensor, call.buffer(tensor), {1, 1, rows, sizes.back()}, {0, 0, row_stride, strides.back()}};
  }

  int64_t rows() const { return sizes[kRows]; }
  int64_t cols() const { return sizes[kCols]; }

  Matrix t() const {
    return {
        tensor, buffer, {sizes[0], sizes[1], cols(), rows()}, {strides[0], strides[1], strides[kCols], strides[kRows]}};
  }

  // Whether the rows lie closer together than the columns. The stride of a single row or column says nothing.
  bool is_column_major() const {
    if (rows() == 1) return cols() > 1 && strides[kCols] != 1;
    return cols() == 1 ? strides[kRows] == 1 : strides[kCols] > strides[kRows];
  }

  // Tensor cores load rows in 16-byte pieces. A matrix that does not come in those is copied into padded rows.
  Matrix with_addressable_rows(Call& call) const {
    const int vector = 16 / size_of(buffer.dtype);
    Matrix result = *this;
    if (cols() == 1) result.strides[kCols] = 1;
    if (rows() == 1) result.strides[kRows] = vector;
    for (int dim : {0, 1}) {
      if (sizes[dim] == 1) result.strides[dim] = 0;
    }
    const int64_t* steps = result.strides;
    const bool aligned =
        reinterpret_cast<uintptr_t>(buffer.data) % 16 == 0 && (steps[0] | steps[1] | steps[kRows]) % vector == 0;
    return !buffer || (aligned && steps[kCols] == 1 && steps[kRows] > 0) ? result : with_padded_rows(call);
  }

  // A copy. A broadcast batch is copied once, and long rows start on a cache line. The last row is padded too, or
  // compute-sanitizer would take a short cp.async at its end for a stray one.
  Matrix with_padded_rows(Call& call) const {
    const DType dtype = buffer.dtype;
    const Shape shape{strides[0] ? sizes[0] : 1, strides[1] ? sizes[1] : 1, rows(), cols()};
    const int64_t pitch = round_up(cols(), (cols() > 256 ? 128 : 16) / size_of(dtype));
    const Shape padded{shape[0] > 1 ? shape[1] * rows() * pitch : 0, shape[1] > 1 ? rows() * pitch : 0, pitch, 1};
    Matrix result = *this;
    result.tensor = view_of(call.keep_alive(call.empty({shape[0], shape[1], rows(), pitch}, dtype)), shape, padded);
    result.buffer = call.buffer(result.tensor);
    call.copy_into(result.tensor, view_of(tensor, shape, Shape(strides, strides + 4)));
    std::copy(padded.begin(), padded.end(), result.strides);
    return result;
  }
};

// A contiguous copy in the accumulator's dtype, for two side operands that a kernel reads by one dtype.
inline Tensor widened(Call& call, const Tensor& tensor, DType accumulator) {
  call.require_accumulates_in(dtype_of(tensor), accumulator);
  const Tensor copy = call.keep_alive(call.empty(tensor.sizes(), accumulator));
  call.copy_into(copy, tensor);
  return copy;
}

// A copy of two matrices side by side, in the layout of the first.
inline Matrix joined(Call& call, const Matrix& left, const Matrix& right) {
  const int64_t rows = left.rows(), cols = left.cols() + right.cols();
  const Shape strides = left.is_column_major() ? Shape{1, round_up(rows, 8)} : Shape{round_up(cols, 8), 1};
  const Tensor both = call.keep_alive(call.empty({rows, cols}, strides, left.buffer.dtype));
  for (const Matrix* part : {&left, &right}) {
    const Shape shape{rows, part->cols()};
    call.copy_into(view_of(both, shape, strides, part == &left ? 0 : left.cols() * strides[1]),
                   view_of(part->tensor, shape, Shape(part->strides + 2, part->strides + 4)));
  }
  return Matrix::batched(call, both);
}

// One product: set its epilogue, then run it.
class Product {
 public:
  Product(Call& call, const Matrix& a, const Matrix& b, bool allow_tf32) : call_(call), a_(a), b_(b.t()) {
    call.require(a.cols() == b.rows() && a.sizes[0] == b.sizes[0] && a.sizes[1] == b.sizes[1],
                 "matrices whose sizes agree");
    p = {.dtype = a.buffer.dtype, .m = a.rows(), .n = b.cols(), .k = a.cols(), .batch = {a.sizes[0], a.sizes[1]}};
    p.epilogue.dtype = p.dtype;
    p.epilogue.stride = p.n;
    path_ = path_for(call.gpu(), p, allow_tf32);
  }

  void set_output_dtype(DType dtype) {
    call_.require(dtype == p.dtype || dtype == accumulator_of(p.dtype), "an output in the operands' dtype or float32");
    p.epilogue.dtype = dtype;
  }

  void set_bias(const MaybeTensor& bias, const MaybeTensor& up_bias = {}) {
    const DType accumulator = accumulator_of(p.dtype);
    if (bias && up_bias && dtype_of(*bias) != dtype_of(*up_bias))
      return set_bias(widened(call_, *bias, accumulator), widened(call_, *up_bias, accumulator));
    const Buffer values = call_.side_operand(bias, p.n, accumulator);
    const Buffer up_values = call_.side_operand(up_bias, p.n, accumulator);
    p.epilogue.bias = {values.data, up_values.data, bias ? values.dtype : up_values.dtype};
  }

  template <typename... Steps>
  void set_steps(const Steps&... steps) {
    p.epilogue.set_chain(p.dtype, steps...);
  }

  // Adds a * b to the product, or for a gated one also a * b_up, as further steps of k.
  void extend(const Matrix& a, const Matrix& b, const std::optional<Matrix>& b_up = {}) {
    second_ = {a, b.t(), b_up.value_or(b).t()};
    for (const Matrix* matrix : {&second_->a, &second_->b, &second_->b_up}) {
      call_.require(matrix->rows() == (matrix == &second_->a ? p.m : p.n) && matrix->cols() == a.cols() &&
                        a.cols() > 0 && matrix->buffer.dtype == p.dtype && p.matrices() == 1,
                    "a second pair of operands that fits the first");
    }
  }

  // For the steps to read. It has the product's elements, and the output's dtype.
  void set_input(int index, const MaybeTensor& input) {
    p.epilogue.inputs[index] = call_.contiguous(input, p.matrices() * p.m * p.n, p.epilogue.dtype).data;
  }

  // Its rows have the shape of those of `like`, which is A in any number of dimensions.
  Tensor new_output(int index, const Tensor& like) {
    constexpr size_t kMostDims = 64;
    const auto given = like.sizes();
    call_.require(given.size() <= kMostDims, "at most 64 dimensions");
    int64_t sizes[kMostDims];
    std::copy(given.begin(), given.end(), sizes);
    sizes[given.size() - 1] = p.n;
    Tensor output = call_.empty({sizes, given.size()}, p.epilogue.dtype);
    p.epilogue.outputs[index] = is_empty() ? nullptr : output.mutable_data_ptr();
    return output;
  }

  // Completes the problem. An operand that the path cannot address is copied.
  void set_operands(std::optional<Matrix> b_up = {}) {
    const bool folds = second_ && path_ == Path::sm90 && size_of(p.dtype) == 2;
    if (second_ && !folds) {  // The other kernels take one pair.
      a_ = joined(call_, a_, second_->a), b_ = joined(call_, b_, second_->b);
      if (b_up) b_up = joined(call_, b_up->t(), second_->b_up).t();
      p.k = a_.cols();
    }
    p.a = as_it_lies(a_, p.row_sums || a_.is_column_major());
    p.b = as_it_lies(b_, !b_up && b_.is_column_major());
    if (p.dtype == DType::f32 && path_ == Path::sm90) {
      if (suits_tf32_wgmma(call_.gpu(), p)) {
        p.a.transposed = p.b.transposed = false;
      } else {
        path_ = Path::sm80;
      }
    }
    p.a = operand(a_, p.a.transposed), p.b = operand(b_, p.b.transposed);
    if (b_up) p.b_up = operand(b_up->t(), false);
    if (b_up && path_ != Path::simt && p.b.outer_stride != p.b_up.outer_stride) {
      p.b = operand(b_.with_padded_rows(call_), false);
      p.b_up = operand(b_up->t().with_padded_rows(call_), false);
    }
    if (!folds) return;
    extension_ = {p.k, second_->a.cols(), operand(second_->a, p.a.transposed), operand(second_->b, p.b.transposed)};
    if (b_up) extension_.b_up = operand(second_->b_up, false);
    p.extension = &extension_;
    p.k = round_up(p.k, 64) + extension_.k;
  }

  bool is_empty() const { return p.matrices() * p.m * p.n == 0; }

  Plan plan() const { return make_plan(call_.gpu(), p, path_); }

  void run(const std::optional<Matrix>& b_up = {}) {
    if (is_empty()) return;
    set_operands(b_up);
    gemm::run(call_.gpu(), task(plan()));
  }

  // Once the operands are set.
  Task task(const Plan& plan) {
    const int64_t size = workspace_size(p, plan);
    return {p, plan, size ? call_.workspace(size, accumulator_of(p.dtype)).data : nullptr};
  }

  // A as set_operands() left it. Another product that takes it from here spares a second padded copy.
  const Matrix& a() const { return a_; }

  Path path() const { return path_; }

  Problem p;

 private:
  Operand operand(Matrix&& matrix, bool transposed) { return operand(matrix, transposed); }

  // `matrix` is [m or n, k].
  Operand operand(Matrix& matrix, bool transposed) {
    call_.require(matrix.buffer.dtype == p.dtype, "operands of one dtype");
    if (path_ != Path::simt)
      matrix = transposed ? matrix.t().with_addressable_rows(call_).t() : matrix.with_addressable_rows(call_);
    return as_it_lies(matrix, transposed);
  }

  static Operand as_it_lies(const Matrix& matrix, bool transposed) {
    const int64_t* strides = matrix.strides;
    return {matrix.buffer.data, strides[Matrix::kRows], strides[Matrix::kCols], {strides[0], strides[1]}, transposed};
  }

  struct SecondPair {
    Matrix a, b, b_up;
  };

  Call& call_;
  Matrix a_, b_;
  std::optional<SecondPair> second_;
  Extension extension_;
  Path path_;
};

}  // namespace fastops::gemm
