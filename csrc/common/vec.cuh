// Vec: a few values in one thread's registers, with elementwise arithmetic.
#pragma once

#include "common/math.cuh"

namespace fastops {

template <typename A, int N>
struct Vec {
  A values[N];

  template <typename Make>
  static FASTOPS_DEVICE Vec from(Make&& value_at) {
    Vec result;
    FASTOPS_UNROLL
    for (int i = 0; i < N; ++i) result[i] = value_at(i);
    return result;
  }

  static FASTOPS_DEVICE Vec filled(A value) {
    return from([&](int) { return value; });
  }

  FASTOPS_DEVICE A& operator[](int i) { return values[i]; }
  FASTOPS_DEVICE const A& operator[](int i) const { return values[i]; }

  template <typename Function>
  FASTOPS_DEVICE Vec map(Function&& function) const {
    return from([&](int i) { return function(values[i]); });
  }

  // Replaces everything from index `count` on, so that a ragged end stays out of a reduction.
  FASTOPS_DEVICE Vec first(int count, A rest) const {
    return from([&](int i) { return i < count ? values[i] : rest; });
  }

  FASTOPS_DEVICE A sum() const {
    A total = values[0];
    FASTOPS_UNROLL
    for (int i = 1; i < N; ++i) total += values[i];
    return total;
  }

  FASTOPS_DEVICE A max() const {
    A largest = values[0];
    FASTOPS_UNROLL
    for (int i = 1; i < N; ++i) largest = fmax(largest, values[i]);
    return largest;
  }

#define FASTOPS_VEC_OPERATOR(op)                                      \
  friend FASTOPS_DEVICE Vec operator op(const Vec& a, const Vec& b) { \
    return from([&](int i) { return a[i] op b[i]; });                 \
  }                                                                   \
  friend FASTOPS_DEVICE Vec operator op(const Vec& a, A b) {          \
    return from([&](int i) { return a[i] op b; });                    \
  }                                                                   \
  template <typename Other>                                           \
  FASTOPS_DEVICE Vec& operator op## = (const Other& other) {          \
    return *this = *this op other;                                    \
  }
  FASTOPS_VEC_OPERATOR(+)
  FASTOPS_VEC_OPERATOR(-)
  FASTOPS_VEC_OPERATOR(*)
#undef FASTOPS_VEC_OPERATOR
};

}  // namespace fastops
