// Hints to the compiler and to L2. None changes a result.
#pragma once

#include "common/ptx/scalar.cuh"

namespace fastops::ptx {

// Hides where a value came from, or the compiler would compute it again at each use, to save a register.
FASTOPS_DEVICE float pinned(float value) {
  asm volatile("" : "+f"(value));
  return value;
}

FASTOPS_DEVICE double pinned(double value) { return value; }

template <typename Vector>
FASTOPS_DEVICE Vector load_evicting_first(const Vector* address) {
  using Bits = std::conditional_t<sizeof(Vector) == 16, uint4, uint2>;
  return __builtin_bit_cast(Vector, __ldcs(reinterpret_cast<const Bits*>(address)));
}

// Asks L2 for a range of memory. Each of `threads` threads calls it with the same range.
FASTOPS_DEVICE void prefetch_range(const void* start, int bytes, int thread, int threads) {
#if __CUDA_ARCH__ >= 900
  if (thread == 0 && bytes >= 16) {
    asm volatile(
        "cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(reinterpret_cast<uintptr_t>(start) & ~uintptr_t{15}),
        "r"(bytes & ~15));
  }
#else
  _Pragma("unroll 1") for (int at = 32 * thread; at < bytes; at += 32 * threads) {
    prefetch_to_l2(static_cast<const char*>(start) + at);
  }
#endif
}

}  // namespace fastops::ptx
