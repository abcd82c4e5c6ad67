// ReLU's backward from the signs of its result, on the sum of two consumers' gradients.
//
// A thread takes a few 16-byte vectors. Bound by memory: each tensor moves once.
#include "common/memory.cuh"
#include "common/runtime/launch.cuh"
#include "folding/folding.h"

namespace fastops::folding {

constexpr int kThreads = 256, kVectors = 2;

__global__ void __launch_bounds__(kThreads)
    rectified_gradient_kernel(const bf16* grad, const bf16* other_grad, const uint8_t* signs, bf16* out,
                              int64_t vectors) {
  // Last to first, since the product before it left its last rows in L2.
  const int64_t first = int64_t{gridDim.x - 1 - blockIdx.x} * kThreads * kVectors + threadIdx.x;
  Packed<bf16, 8> grads[kVectors], others[kVectors] = {};
  uint8_t bits[kVectors];
  ptx::await_previous_kernel();
  each_index<kVectors>([&](int i) {
    const int64_t vector = smaller(first + i * kThreads, vectors - 1);
    grads[i] = load_aligned<8>(grad + 8 * vector), bits[i] = signs[vector];
    if (other_grad) others[i] = load_aligned<8>(other_grad + 8 * vector);
  });
  each_index<kVectors>([&](int i) {
    const auto sum = grads[i].unpack() + others[i].unpack();
    const auto passed = Vec<float, 8>::from([&](int bit) { return bits[i] >> bit & 1 ? sum[bit] : 0; });
    if (first + i * kThreads < vectors) store_aligned(out + 8 * (first + i * kThreads), pack<bf16>(passed));
  });
}

void rectified_gradient(const Gpu& gpu, const bf16* grad, const bf16* other_grad, const uint8_t* signs, bf16* out,
                        int64_t count) {
  launch(rectified_gradient_kernel, gpu,
         {.blocks = ceil_div(count / 8, kThreads * kVectors), .threads = kThreads, .starts_early = true}, grad,
         other_grad, signs, out, count / 8);
}

}  // namespace fastops::folding
