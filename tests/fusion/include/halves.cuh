// Shadows the header of the same name, and adds the little of CUDA that generated kernels use.
#pragma once

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(threads)
#define memcpy __builtin_memcpy

static struct {
  unsigned x;
} blockIdx, threadIdx;

// <cmath> would take longer to compile than the kernel.
#define UNARY(name)                                                    \
  static inline float name(float x) { return __builtin_##name##f(x); } \
  static inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name)                                                               \
  static inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
  static inline double name(double x, double y) { return __builtin_##name(x, y); }

// clang-format off
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p) UNARY(sqrt) UNARY(erf) UNARY(erfc)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh)
UNARY(acosh) UNARY(atanh) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(fabs)
BINARY(pow) BINARY(atan2) BINARY(fmod)

static inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }

template <typename T>
T rsqrt(T x) { return 1 / sqrt(x); }
// clang-format on

struct float16 {
  _Float16 value;

  float16() = default;
  explicit float16(float x) : value(x) {}
  explicit operator float() const { return value; }
};

struct bfloat16 {
  unsigned short bits;

  bfloat16() = default;
  explicit bfloat16(float x) {
    const auto wide = __builtin_bit_cast(unsigned, x);
    bits = x != x ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return __builtin_bit_cast(float, unsigned(bits) << 16); }
};
