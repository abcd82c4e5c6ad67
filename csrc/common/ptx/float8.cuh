// FP8: the conversion to e4m3 and its products, from Ada on.
#pragma once

#include "common/ptx/wgmma.cuh"

namespace fastops::ptx {

// Kernels test this with `if constexpr`, so that they compile to nothing for older GPUs.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 890
constexpr bool kHasFloat8 = true;
#else
constexpr bool kHasFloat8 = false;
#endif

// Rounds to nearest even, saturates, and packs in memory order.
FASTOPS_DEVICE uint32_t narrow_to_e4m3(float a, float b, float c, float d) {
  uint32_t word;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      "mov.b32 %0, {low, high}; }"
      : "=r"(word)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return word;
}

// Read at each use, or all that follows from it would be hoisted into registers that an epilogue lacks.
FASTOPS_DEVICE int lane_afresh() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// In each half of a word, as unsigned integers.
FASTOPS_DEVICE uint32_t max_of_halves(uint32_t a, uint32_t b) { return __vmaxu2(a, b); }

FASTOPS_DEVICE uint32_t max_of_warp(uint32_t value) {
  asm volatile("redux.sync.max.u32 %0, %0, 0xffffffff;" : "+r"(value));
  return value;
}

FASTOPS_DEVICE void atomic_max(uint32_t* place, uint32_t value) { atomicMax(place, value); }

// d[16x8] += a[16x32] * b[32x8]
FASTOPS_DEVICE void mma_e4m3(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
      "{%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// d[64xN] = a[64x32] * b[32xN] + (accumulate ? d : 0), with k contiguous. The sum keeps only about 14 bits.
template <int N>
FASTOPS_DEVICE void wgmma_e4m3(float (&d)[N / 2], uint64_t a, uint64_t b, bool accumulate) {
  static_assert(N == 192 || N == 256);
  if constexpr (N == 192) FASTOPS_WGMMA_OF(32, "e4m3", 192, "%96, %97", "%98", "", "l"(a), "l"(b), "r"(+accumulate));
  if constexpr (N == 256) FASTOPS_WGMMA_OF(32, "e4m3", 256, "%128, %129", "%130", "", "l"(a), "l"(b), "r"(+accumulate));
}

}  // namespace fastops::ptx
