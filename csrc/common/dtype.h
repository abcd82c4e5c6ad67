// Element types, and the step from a run-time dtype to a template argument.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <type_traits>

namespace fastops {

// Storage only: all arithmetic happens in Accumulator<T>.
struct f16 {
  uint16_t bits;
};
struct bf16 {
  uint16_t bits;
};

enum class DType : int8_t { f16, bf16, f32, f64, i32, i64 };

template <typename T>
constexpr bool is_half = std::is_same_v<T, f16> || std::is_same_v<T, bf16>;

template <typename T>
using Accumulator = std::conditional_t<is_half<T>, float, T>;

constexpr int size_of(DType dtype) {
  if (dtype == DType::f16 || dtype == DType::bf16) return 2;
  return dtype == DType::f32 || dtype == DType::i32 ? 4 : 8;
}

constexpr DType accumulator_of(DType dtype) { return dtype == DType::f64 ? DType::f64 : DType::f32; }

// A pointer that knows its element type. Null stands for an absent optional tensor.
struct Buffer {
  void* data = nullptr;
  DType dtype = DType::f32;

  template <typename T>
  constexpr T* as() const {
    return static_cast<T*>(data);
  }
  constexpr explicit operator bool() const { return data != nullptr; }
};

// Calls visit(T{}) with the T that `dtype` names.
template <typename Visit>
void with_half_type(DType dtype, Visit&& visit) {
  if (dtype == DType::f16) return visit(f16{});
  if (dtype == DType::bf16) return visit(bf16{});
  throw std::invalid_argument("fastops: this kernel does not take the given dtype");
}

// There, float means TF32.
template <typename Visit>
void with_tensor_core_type(DType dtype, Visit&& visit) {
  dtype == DType::f32 ? visit(float{}) : with_half_type(dtype, visit);
}

template <typename Visit>
void with_float_type(DType dtype, Visit&& visit) {
  if (dtype == DType::f32) return visit(float{});
  if (dtype == DType::f64) return visit(double{});
  with_half_type(dtype, visit);
}

// Calls visit(A{}, B{}) for the pairs that mixed precision makes: equal types, or a half type and float.
template <typename Visit>
void with_mixed_types(DType a, DType b, Visit&& visit) {
  if (a == b) return with_float_type(a, [&](auto same) { visit(same, same); });
  if (a == DType::f32) return with_half_type(b, [&](auto half) { visit(float{}, half); });
  if (b == DType::f32) return with_half_type(a, [&](auto half) { visit(half, float{}); });
  throw std::invalid_argument("fastops: this kernel does not take the given pair of dtypes");
}

}  // namespace fastops
