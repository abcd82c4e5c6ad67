// Integer helpers for host and device.
#pragma once

#include <cstdint>

namespace fastops {

constexpr int kWarpSize = 32;

template <typename A, typename B>
constexpr auto ceil_div(A value, B divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename A, typename B>
constexpr auto round_up(A value, B multiple) {
  return ceil_div(value, multiple) * multiple;
}

// By value, unlike std::min and std::max, so that device code may pass constants.
template <typename A, typename B>
constexpr auto smaller(A a, B b) {
  return a < b ? a : b;
}

template <typename A, typename B>
constexpr auto larger(A a, B b) {
  return a < b ? b : a;
}

constexpr int next_power_of_two(int value) {
  int power = 1;
  while (power < value) power *= 2;
  return power;
}

}  // namespace fastops
