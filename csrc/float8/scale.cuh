// A scale is the least power of two that brings its values within e4m3's 448, so scaling never rounds.
//
// Magnitudes are compared by their bits, among which NaN is the largest. A scale grows with the magnitude, so the
// largest of the parts' scales is that of the whole, in whatever order they come.
#pragma once

#include "common/memory.cuh"
#include "common/ptx/float8.cuh"

namespace fastops::float8 {

constexpr uint32_t kInfinityBits = 0x7f800000, kNanBits = 0x7fc00000;

FASTOPS_DEVICE uint32_t magnitude(float value) { return __float_as_uint(value) & 0x7fffffff; }

// 0 for values that are all zero. It is NaN if any is not finite, since the cast would hide that from a loss scaler.
FASTOPS_DEVICE uint32_t scale_bits(uint32_t amax) {
  const int exponent = int((amax + 0x1fffff) >> 23) - 8;  // 448 is 1.75 * 2^8.
  return amax >= kInfinityBits ? kNanBits : larger(exponent, 0) << 23;
}

FASTOPS_DEVICE float inverse_of(uint32_t scale) {
  return __uint_as_float(scale == kNanBits ? kNanBits : 0x7f000000 - scale);
}

FASTOPS_DEVICE void raise_scale(float* scale, uint32_t amax) {
  ptx::atomic_max(reinterpret_cast<uint32_t*>(scale), scale_bits(amax));
}

// The largest magnitude that one thread has seen. Half types stay paired.
template <typename T>
struct Amax {
  uint32_t bits = 0;

  template <int N>
  FASTOPS_DEVICE void see(const Packed<T, N>& values) {
    FASTOPS_UNROLL
    for (const auto word : values.words) {
      if constexpr (is_half<T>) {
        bits = ptx::max_of_halves(bits, word & 0x7fff7fff);
      } else {
        bits = larger(bits, magnitude(word));
      }
    }
  }

  FASTOPS_DEVICE uint32_t of_thread() const {
    if constexpr (is_half<T>) {
      return magnitude(widen(T{static_cast<uint16_t>(larger(bits >> 16, bits & 0xffff))}));
    } else {
      return bits;
    }
  }

  FASTOPS_DEVICE uint32_t of_warp() const { return ptx::max_of_warp(of_thread()); }
};

}  // namespace fastops::float8
