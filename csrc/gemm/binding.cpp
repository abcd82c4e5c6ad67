// Bare products. The layers' bindings are in linear.cpp.
#include "gemm/product.h"
#include "gemm/steps/accumulate.h"

namespace fastops::gemm {
namespace {

Tensor gemm(Tensor a, Tensor b, ScalarType dtype, bool allow_tf32) {
  Call call("gemm", a);
  Product product(call, Matrix::batched(call, a), Matrix::batched(call, b), allow_tf32);
  product.set_output_dtype(dtype_of(dtype));
  Tensor out = product.new_output(0, a);
  product.run();
  return out;
}

void gemm_into(Tensor out, Tensor a, Tensor b, MaybeTensor bias, bool accumulates, bool allow_tf32) {
  Call call("gemm_into", a);
  Product product(call, Matrix::batched(call, a), Matrix::batched(call, b), allow_tf32);
  call.require(a.dim() == 2 && out.dim() == 2 && out.size(0) == product.p.m && out.size(1) == product.p.n &&
                   (out.stride(1) == 1 || out.size(1) <= 1 || out.size(0) == 0),
               "an output of the product's shape, with contiguous rows");
  product.set_output_dtype(dtype_of(out));
  product.set_bias(bias);
  Epilogue& e = product.p.epilogue;
  e.stride = out.stride(0);
  e.outputs[0] = call.buffer(out).data;
  if (accumulates) accumulate(e, product.p.dtype);
  product.run();
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("gemm", TORCH_BOX(&gemm));
  library.impl("gemm_into", TORCH_BOX(&gemm_into));
}

}  // namespace fastops::gemm
