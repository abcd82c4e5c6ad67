// From tensors to a Problem: what the family's bindings share.
#pragma once

#include "binding/call.h"
#include "gemm/gemm.h"

namespace fastops::gemm {

// A view of a tensor as [batch, batch, rows, cols]. Making one costs no call into torch.
struct Matrix {
  static constexpr int kRows = 2, kCols = 3;
  Tensor tensor;
  int64_t sizes[4], strides[4];

  // The last two dimensions, after at most two of batch.
  static Matrix batched(const Call& call, const Tensor& tensor) {
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    call.require(sizes.size() >= 2 && sizes.size() <= 4, "two to four dimensions");
    Matrix matrix{tensor, {1, 1}, {0, 0}};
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
    return {tensor, {1, 1, rows, sizes.back()}, {0, 0, row_stride, strides.back()}};
  }

  int64_t rows() const { return sizes[kRows]; }
  int64_t cols() const { return sizes[kCols]; }

  Matrix t() const {
    return {tensor, {sizes[0], sizes[1], cols(), rows()}, {strides[0], strides[1], strides[kCols], strides[kRows]}};
  }

  // Whether the rows lie closer together than the columns. The stride of a single row or column says nothing.
  bool is_column_major() const {
    if (rows() == 1) return cols() > 1 && strides[kCols] != 1;
    return cols() == 1 ? strides[kRows] == 1 : strides[kCols] > strides[kRows];
  }

  // Tensor cores load rows in 16-byte pieces. A matrix that does not come in those is copied into padded rows.
  Matrix with_addressable_rows(Call& call) const {
    const int vector = 16 / size_of(dtype_of(tensor));
    Matrix result = *this;
    if (cols() == 1) result.strides[kCols] = 1;
    if (rows() == 1) result.strides[kRows] = vector;
    for (int dim : {0, 1}) {
      if (sizes[dim] == 1) result.strides[dim] = 0;
    }
    const int64_t* steps = result.strides;
    const bool aligned = reinterpret_cast<uintptr_t>(call.buffer(tensor).data) % 16 == 0 &&
                         (steps[0] | steps[1] | steps[kRows]) % vector == 0;
    return tensor.numel() == 0 || (aligned && steps[kCols] == 1 && steps[kRows] > 0) ? result : with_padded_rows(call);
  }

  // A copy. A broadcast batch is copied once, and long rows start on a cache line.
  Matrix with_padded_rows(Call& call) const {
    const DType dtype = dtype_of(tensor);
    const Shape shape{strides[0] ? sizes[0] : 1, strides[1] ? sizes[1] : 1, rows(), cols()};
    const int64_t pitch = round_up(cols(), (cols() > 256 ? 128 : 16) / size_of(dtype));
    const Shape padded{shape[0] > 1 ? shape[1] * rows() * pitch : 0, shape[1] > 1 ? rows() * pitch : 0, pitch, 1};
    Matrix result = *this;
    result.tensor = call.keep_alive(call.empty(shape, padded, dtype));
    call.copy_into(result.tensor, view_of(tensor, shape, Shape(strides, strides + 4)));
    std::copy(padded.begin(), padded.end(), result.strides);
    return result;
  }
};

// One product: set its epilogue, then run it.
class Product {
 public:
  Product(Call& call, const Matrix& a, const Matrix& b, bool allow_tf32) : call_(call), a_(a), b_(b.t()) {
    call.require(a.cols() == b.rows() && a.sizes[0] == b.sizes[0] && a.sizes[1] == b.sizes[1],
                 "matrices whose sizes agree");
    p = {.dtype = dtype_of(a.tensor), .m = a.rows(), .n = b.cols(), .k = a.cols(), .batch = {a.sizes[0], a.sizes[1]}};
    p.epilogue.dtype = p.dtype;
    p.epilogue.stride = p.n;
    path_ = path_for(call.gpu(), p, allow_tf32);
  }

  void set_output_dtype(DType dtype) {
    call_.require(dtype == p.dtype || dtype == accumulator_of(p.dtype), "an output in the operands' dtype or float32");
    p.epilogue.dtype = dtype;
  }

  void set_bias(const MaybeTensor& bias) { p.epilogue.bias = call_.side_operand(bias, p.n, accumulator_of(p.dtype)); }

  void fuse(Fusion fusion, const MaybeTensor& first, const MaybeTensor& second = {}) {
    p.epilogue.fusion = fusion;
    p.epilogue.inputs[0] = call_.contiguous(first, p.matrices() * p.m * p.n, p.epilogue.dtype).data;
    p.epilogue.inputs[1] = call_.contiguous(second, p.matrices() * p.m * p.n, p.epilogue.dtype).data;
  }

  void fuse(Fusion fusion, const std::string& activation) {
    p.epilogue.fusion = fusion;
    p.epilogue.activation = activation_named(activation);
  }

  // `shape` has the product's elements, in any number of dimensions.
  Tensor new_output(int index, const Shape& shape, bool wanted = true) {
    Tensor output = call_.empty_if(wanted, shape, p.epilogue.dtype);
    p.epilogue.outputs[index] = call_.buffer(output).data;
    return output;
  }

  // Completes the problem. An operand that the path cannot address is copied.
  void set_operands(const std::optional<Matrix>& b_up = {}) {
    p.a = operand(a_, p.row_sums || a_.is_column_major());
    p.b = operand(b_, !b_up && b_.is_column_major());
    if (b_up) p.b_up = operand(b_up->t(), false);
    if (b_up && path_ != Path::simt && p.b.outer_stride != p.b_up.outer_stride) {
      p.b = operand(b_.with_padded_rows(call_), false);
      p.b_up = operand(b_up->t().with_padded_rows(call_), false);
    }
  }

  bool is_empty() const { return p.matrices() * p.m * p.n == 0; }

  Plan plan() const { return make_plan(call_.gpu(), p, path_); }

  void run(const std::optional<Matrix>& b_up = {}) {
    if (is_empty()) return;
    set_operands(b_up);
    multiply(plan());
    finish();
  }

  // The two steps of run(), for a caller that has set the operands, and orders the launches of several products.
  void multiply(const Plan& plan) {
    plan_ = plan;
    if (const int64_t size = workspace_size(p, plan)) workspace_ = call_.workspace(size, accumulator_of(p.dtype)).data;
    gemm::multiply(call_.gpu(), p, plan, workspace_);
  }

  void finish() const { gemm::finish(call_.gpu(), p, plan_, workspace_); }

  // A as set_operands() left it. Another product that takes it from here spares a second padded copy.
  const Matrix& a() const { return a_; }

  Path path() const { return path_; }

  Problem p;

 private:
  Operand operand(Matrix&& matrix, bool transposed) { return operand(matrix, transposed); }

  // `matrix` is [m or n, k].
  Operand operand(Matrix& matrix, bool transposed) {
    call_.require(dtype_of(matrix.tensor) == p.dtype, "operands of one dtype");
    if (path_ != Path::simt)
      matrix = transposed ? matrix.t().with_addressable_rows(call_).t() : matrix.with_addressable_rows(call_);
    const int64_t* strides = matrix.strides;
    return {call_.buffer(matrix.tensor).data,
            strides[Matrix::kRows],
            strides[Matrix::kCols],
            {strides[0], strides[1]},
            transposed};
  }

  Call& call_;
  Matrix a_, b_;
  Path path_;
  Plan plan_{};
  void* workspace_ = nullptr;
};

inline Shape with_last_size(const Tensor& tensor, int64_t size) {
  Shape shape = shape_of(tensor);
  shape.back() = size;
  return shape;
}

}  // namespace fastops::gemm
