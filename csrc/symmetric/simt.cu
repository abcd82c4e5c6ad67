// The epilogue alone, on whole float32 products. Bound by memory.
#include "common/memory.cuh"
#include "common/runtime/launch.cuh"
#include "symmetric/symmetric.h"

namespace fastops::symmetric {

constexpr int kThreads = 256, kWidth = 4;

__global__ void __launch_bounds__(kThreads) finish_products_kernel(const float* products, const f16* c, f16* out,
                                                                   int64_t size, int64_t n, Coefficients coefficients) {
  const int64_t at = thread_in_grid() * kWidth;
  if (at >= size) return;
  Vec<float, kWidth> z = load_aligned<kWidth>(products + at).unpack() * coefficients.alpha;
  if (c) z += load_aligned<kWidth>(c + at).unpack() * coefficients.beta;
  const int64_t to_diagonal = at / n % n - at % n;
  each_index<kWidth>([&](int i) { z[i] += i == to_diagonal ? coefficients.gamma : 0; });
  store_aligned(out + at, pack<f16>(z));
}

void finish_products(const Gpu& gpu, const float* products, const gemm::Problem& p, const Coefficients& coefficients) {
  const int64_t size = p.matrices() * p.n * p.n;
  launch(finish_products_kernel, gpu, {.blocks = ceil_div(size, kThreads * kWidth), .threads = kThreads}, products,
         static_cast<const f16*>(p.epilogue.inputs[0]), static_cast<f16*>(p.epilogue.outputs[0]), size, p.n,
         coefficients);
}

}  // namespace fastops::symmetric
