// The types and the functions that a lane's code names, beyond CUDA's own.
#pragma once

#include <ptx.cuh>

#define INLINE __device__ __forceinline__
#define INLINE_LAMBDA __attribute__((always_inline))

using uint8 = unsigned char;
using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint64 = unsigned long long;

template <typename To, typename From>
INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// As in torch, NaN wins, and has no sign.
template <typename T>
INLINE T maximum(T a, T b) {
  return a != a || a > b ? a : b;
}
template <typename T>
INLINE T minimum(T a, T b) {
  return a != a || a < b ? a : b;
}
template <typename T>
INLINE T sign(T x) {
  return T((x > T(0)) - (x < T(0)));
}
template <typename T>
INLINE T magnitude(T x) {
  return x < T(0) ? T(-x) : x;
}
INLINE float magnitude(float x) { return fabs(x); }
INLINE double magnitude(double x) { return fabs(x); }
template <typename Math, typename T>
INLINE T sigmoid(Math& math, T x) {
  return math.divide(T(1), T(1) + exp(-x));
}

constexpr float kLargeAngle = 1e5f;

// sin(x) = +-sin(x - k * pi), by one minimax polynomial, within 2 ulp. CUDA's has that bound too, but chooses between
// two polynomials, and takes twice the instructions.
INLINE float sine_of_small(float x) {
  constexpr float kShift = 0x1.8p23f;  // leaves k in the lowest bits
  const float shifted = fma(x, 0.318309873f, kShift), k = shifted - kShift;
  const float rest = fma(k, -1.07806059e-14f, fma(k, -1.50995788e-07f, fma(k, -3.14159250f, x)));
  const float r = bit_cast<float>(bit_cast<unsigned>(rest) ^ bit_cast<unsigned>(shifted) << 31), square = r * r;
  const float tail =
      fma(fma(fma(2.60458205e-06f, square, -0.000198090886f), square, 0.00833305996f), square, -0.166666597f);
  return fma(tail, fma(square, r, 0.f), r);  // Adding zero keeps the sign of sin(-0).
}

__device__ __noinline__ float sine_of_large(float x) { return sin(x); }

// The functions that branch on their arguments.
struct FullRange {
  template <typename T>
  static INLINE T divide(T a, T b) {
    return a / b;
  }
  static INLINE double sine(double x) { return sin(x); }
  static INLINE float sine(float x) { return fabs(x) < kLargeAngle ? sine_of_small(x) : sine_of_large(x); }
};

// The same results without a branch, as long as `hold` stays true.
struct Shortcuts {
  bool hold = true;

  static INLINE double divide(double a, double b) { return a / b; }
  static INLINE double sine(double x) { return sin(x); }

  INLINE float sine(float x) {
    hold &= fabs(x) < kLargeAngle;
    return sine_of_small(x);
  }

  // A Newton step on the reciprocal, and one on the quotient. That rounds correctly where nothing leaves the range.
  INLINE float divide(float a, float b) {
    hold &= (fabs(b) > 0x1p-40f) & (fabs(b) < 0x1p40f) & (fabs(a) < 0x1p80f) & ((fabs(a) > 0x1p-80f) | (a == 0));
    const float guess = rough_reciprocal(b), reciprocal = fma(fma(-b, guess, 1.f), guess, guess);
    const float rough = a * reciprocal;
    return copysign(fma(fma(-b, rough, a), reciprocal, rough), rough);  // The step would lose the sign of a zero.
  }
};
