#include "float8/call.h"
#include "float8/norm.h"
#include "norm/forward_call.h"

namespace fastops::float8 {
namespace {

using Results = std::tuple<MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor>;

Results float8_quantize(Tensor x, MaybeTensor scale, bool rowwise, bool straight, bool transposed,
                        MaybeDType sum_dtype) {
  Float8Call call("float8_quantize", x);
  call.require(!scale || !rowwise, "no scale for a rowwise result");
  gemm::Matrix matrix = gemm::Matrix::flattened(call, x);
  const int64_t rows = matrix.rows(), cols = matrix.cols();
  if (cols > 1 && rows > 0 && matrix.strides[gemm::Matrix::kCols] != 1) matrix = matrix.with_padded_rows(call);
  call.require_accumulates_in(matrix.buffer.dtype, DType::f32);

  QuantizeParams p{.x = matrix.buffer,
                   .rows = rows,
                   .cols = cols,
                   .stride = matrix.strides[gemm::Matrix::kRows],
                   .is_rowwise = rowwise};
  Results results;
  auto& [values, scales, transposed_values, transposed_scales, sums] = results;
  const auto allocate = [&](MaybeTensor& of_values, MaybeTensor& of_scales, const Shape& shape, int64_t lines) {
    of_values = call.empty_values(shape), of_scales = call.empty({rowwise ? lines : 1}, DType::f32);
    return Quantized{call.bytes_of(*of_values), call.buffer(of_scales).as<float>()};
  };
  if (straight) p.straight = allocate(values, scales, shape_of(x), rows);
  if (transposed) p.transposed = allocate(transposed_values, transposed_scales, {cols, rows}, cols);
  sums = call.maybe_output(sum_dtype, {cols}, DType::f32);
  p.column_sums = call.buffer(sums);
  if (sums) p.partial_sums = call.workspace(round_up(rows, kDepth) / kRowsInPartialSum * cols, DType::f32).as<float>();
  if (scale) {
    p.partials = scale->numel();
    call.require(p.partials == 1 || p.partials == kMostPartialScales, "a scale as another FP8 kernel gave it");
    p.partial_scales = call.contiguous(scale, p.partials, DType::f32).as<float>();
    if (p.partials > 1 && reinterpret_cast<uintptr_t>(p.partial_scales) % 16 != 0)
      p.partial_scales = call.buffer(call.copy_of(*scale)).as<float>();
  } else if (!rowwise) {
    p.partial_scales = call.workspace(kMostPartialScales, DType::f32).as<float>();
  }
  quantize(call.gpu(), p);
  return results;
}

std::tuple<Tensor, MaybeTensor, Tensor, Tensor> float8_norm(Tensor x, MaybeTensor residual, MaybeTensor weight,
                                                            MaybeTensor bias, double eps, std::string casting,
                                                            ScalarType dtype, bool centered) {
  Float8Call call("float8_norm", x);
  const Tensor scales = call.empty({kMostPartialScales}, DType::f32);
  float* partial_scales = call.buffer(scales).as<float>();
  clear(call.gpu(), partial_scales, kMostPartialScales);
  const auto launch = [&](const Gpu& gpu, const NormParams& p) { norm_forward(gpu, p, partial_scales); };
  return std::tuple_cat(run_norm_forward(call, x, residual, weight, bias, eps, casting, dtype, centered, launch),
                        std::tuple(scales));
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("float8_quantize", TORCH_BOX(&float8_quantize));
  library.impl("float8_norm", TORCH_BOX(&float8_norm));
}

}  // namespace fastops::float8
