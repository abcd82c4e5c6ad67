#pragma once

#include <immintrin.h>

#include "common/device.cuh"

namespace fastops::ptx {

inline float widen(f16 value) { return _cvtsh_ss(value.bits); }
inline float widen(bf16 value) { return __uint_as_float(uint32_t{value.bits} << 16); }

template <typename T>
uint32_t narrow_pair(float low, float high) {
  const auto round = [](float value) -> uint32_t {
    if (std::is_same_v<T, f16>) return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT);
    const uint32_t bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

inline uint32_t spread_signs(uint32_t pair) { return (pair >> 15 & 0x10001) * 0xffff; }
inline float exp2_approx(float x) { return exp2f(x); }
inline float reciprocal_approx(float x) { return 1 / x; }
inline float tanh_approx(float x) { return tanhf(x); }
inline void prefetch_to_l2(const void*) {}
inline void await_previous_kernel() {}
inline void admit_next_kernel() {}

}  // namespace fastops::ptx
