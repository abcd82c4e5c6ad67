// A norm on half-precision tensors alone moves so few bytes that the tests for its options would set the pace. It gets
// kernels in which those options are constants.
#pragma once

#include "common/row.cuh"
#include "norm/norm.h"

namespace fastops {

enum class Variant { general, plain_layer_norm, plain_rms_norm };

template <typename Half>
constexpr DType kHalfDType = std::is_same_v<Half, f16> ? DType::f16 : DType::bf16;

// Calls visit() with the variant as a constant, for a kernel on operands of types T and U.
template <typename T, typename U, typename Visit>
void with_variant(bool plain, bool centered, Visit&& visit) {
  if constexpr (is_half<T> && is_half<U>) {
    if (plain && centered) return visit(std::integral_constant<Variant, Variant::plain_layer_norm>{});
    if (plain) return visit(std::integral_constant<Variant, Variant::plain_rms_norm>{});
  }
  visit(std::integral_constant<Variant, Variant::general>{});
}

inline bool is_plain(const NormParams& p) {
  const auto matches = [&](Buffer buffer) { return !buffer || buffer.dtype == p.x.dtype; };
  return !p.residual && p.weight && matches(p.y) && matches(p.weight) && matches(p.bias) &&
         (p.centered ? p.casting == Casting::torch : !p.bias);
}

inline bool is_plain(const NormBackwardParams& p) {
  return !p.grad_summed && !p.grad_h_copy && p.weight && p.weight.dtype == p.h.dtype &&
         (p.centered ? p.casting == Casting::torch : !p.grad_bias);
}

// These tell the compiler what is_plain() has found.
template <Variant kVariant, typename T>
FASTOPS_DEVICE void assume_variant(NormParams& p) {
  if (kVariant == Variant::general) return;
  p.residual.data = nullptr;
  p.y.dtype = p.weight.dtype = p.bias.dtype = kHalfDType<T>;
  p.centered = kVariant == Variant::plain_layer_norm;
  if (p.centered) p.casting = Casting::torch;
  if (!p.centered) p.bias.data = nullptr;
}

template <Variant kVariant, typename T>
FASTOPS_DEVICE void assume_variant(NormBackwardParams& p) {
  if (kVariant == Variant::general) return;
  p.grad_summed.data = p.grad_h_copy.data = nullptr;
  p.weight.dtype = kHalfDType<T>;
  p.centered = kVariant == Variant::plain_layer_norm;
  if (p.centered) p.casting = Casting::torch;
  if (!p.centered) p.partial_bias.data = nullptr;
}

template <Variant kVariant, typename Row, typename Params>
FASTOPS_DEVICE typename Row::Values times_weight(const Params& p, Slot s, const typename Row::Values& values) {
  if (kVariant == Variant::general && !p.weight) return values;
  const auto weight = Row::read(p.weight, s);
  return values * (p.casting == Casting::gemma ? weight + 1 : weight);
}

}  // namespace fastops
