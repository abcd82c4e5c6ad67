#include "gemm/product.h"
#include "symmetric/symmetric.h"

namespace fastops::symmetric {
namespace {

// By the gemm family's kernel, so that this one needs no mainloop for cards without tensor cores.
Tensor whole_products(const Tensor& a, const Tensor& b) {
  using torch::stable::detail::from;
  StableIValue stack[] = {from(a), from(b), from(ScalarType::Float), from(false)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("fastops::gemm", "", stack, TORCH_ABI_VERSION));
  return torch::stable::detail::to<Tensor>(stack[0]);
}

Tensor symmetric_gemm(Tensor a, Tensor b, MaybeTensor c, double alpha, double beta, double gamma) {
  Call call("symmetric_gemm", a);
  gemm::Product product(call, gemm::Matrix::batched(call, a), gemm::Matrix::batched(call, b), false);
  gemm::Problem& p = product.p;
  call.require(p.dtype == DType::f16 && p.m == p.n && p.n % 8 == 0,
               "float16 matrices with a square product, whose side is a multiple of 8");
  Tensor out = product.new_output(0, a);
  if (product.is_empty()) return out;
  product.set_input(0, c);
  if (!p.epilogue.has_aligned_rows()) product.set_input(0, call.copy_of(*c));
  const Coefficients coefficients{float(alpha), float(beta), float(gamma)};
  if (product.path() == Path::simt) {
    finish_products(call.gpu(), call.buffer(call.keep_alive(whole_products(a, b))).as<float>(), p, coefficients);
  } else {
    product.set_operands();
    (product.path() == Path::sm90 ? launch_sm90 : launch_sm80)(call.gpu(), p, coefficients);
  }
  return out;
}

}  // namespace

FASTOPS_KERNELS(library) { library.impl("symmetric_gemm", TORCH_BOX(&symmetric_gemm)); }

}  // namespace fastops::symmetric
