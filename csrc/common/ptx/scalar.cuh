// Conversions, special-function-unit approximations, and hints.
#pragma once

#include "common/device.cuh"

namespace fastops::ptx {

FASTOPS_DEVICE float widen(f16 value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

FASTOPS_DEVICE float widen(bf16 value) { return __uint_as_float(uint32_t{value.bits} << 16); }

// Rounds two floats to nearest even and packs them in memory order.
template <typename T>
FASTOPS_DEVICE uint32_t narrow_pair(float low, float high) {
  uint32_t pair;
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
#else
  if constexpr (std::is_same_v<T, f16>) {
    asm("{ .reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }"
        : "=r"(pair)
        : "f"(low), "f"(high));
  } else {
    const auto round = [](float value) {
      const uint32_t bits = __float_as_uint(value);
      return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
    };
    pair = round(low) | round(high) << 16;
  }
#endif
  return pair;
}

// Fills each half of a word with its sign bit.
FASTOPS_DEVICE uint32_t spread_signs(uint32_t pair) {
  asm("prmt.b32 %0, %0, 0, 0xbb99;" : "+r"(pair));
  return pair;
}

// Both are within two units in the last place, and flush subnormals to zero.
FASTOPS_DEVICE float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FASTOPS_DEVICE float reciprocal_approx(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Good to 11 bits.
FASTOPS_DEVICE float tanh_approx(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

FASTOPS_DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// For a kernel that starts early: waits until the previous kernel's writes are visible, and lets the next one be
// scheduled in turn.
FASTOPS_DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// The second half of that alone, for a kernel that needs nothing of the previous one.
FASTOPS_DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace fastops::ptx
