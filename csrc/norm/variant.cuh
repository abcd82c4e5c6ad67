// Tests for a norm's options stand between its loads, and would set the pace. The usual calls get kernels in which
// those options are constants.
#pragma once

#include "common/row.cuh"
#include "norm/norm.h"

namespace fastops {

enum class Variant {
  general,
  plain_layer_norm,  // half-precision tensors alone, and no residual
  plain_rms_norm,
  autocast  // a float32 stream and float32 parameters, between half-precision products
};

constexpr bool is_plain(Variant variant) {
  return variant == Variant::plain_layer_norm || variant == Variant::plain_rms_norm;
}

template <typename Half>
constexpr DType kHalfDType = std::is_same_v<Half, f16> ? DType::f16 : DType::bf16;

// Calls visit() with the variant as a constant, for a kernel on a branch of type T and a stream of type U. Staged
// rows are rare, and take the general kernel.
template <typename T, typename U, typename Row, typename Visit>
void with_variant(Variant variant, Visit&& visit) {
  if constexpr (Row::kIsResident && is_half<T> && is_half<U>) {
    if (variant == Variant::plain_layer_norm)
      return visit(std::integral_constant<Variant, Variant::plain_layer_norm>{});
    if (variant == Variant::plain_rms_norm) return visit(std::integral_constant<Variant, Variant::plain_rms_norm>{});
  } else if constexpr (Row::kIsResident && is_half<T>) {
    if (variant == Variant::autocast) return visit(std::integral_constant<Variant, Variant::autocast>{});
  }
  visit(std::integral_constant<Variant, Variant::general>{});
}

inline bool lacks_or_has(Buffer buffer, DType dtype) { return !buffer || buffer.dtype == dtype; }

// `plain` says whether the operands that only one direction has allow a plain variant.
template <typename Params>
Variant variant_for(const Params& p, DType branch, DType stream, bool plain) {
  if (!p.weight || p.weight.dtype != stream || !lacks_or_has(p.bias, stream) || !lacks_or_has(p.y, branch))
    return Variant::general;
  if (stream != branch) return p.casting == Casting::torch ? Variant::autocast : Variant::general;
  if (!plain || (p.centered ? p.casting != Casting::torch : bool(p.bias))) return Variant::general;
  return p.centered ? Variant::plain_layer_norm : Variant::plain_rms_norm;
}

inline Variant variant_for(const NormParams& p) { return variant_for(p, p.x.dtype, p.residual.dtype, !p.residual); }

inline Variant variant_for(const NormBackwardParams& p) {
  if (!lacks_or_has(p.grad_h_copy, p.grad_y.dtype)) return Variant::general;
  return variant_for(p, p.grad_y.dtype, p.h.dtype,
                     !p.grad_summed && !p.grad_h_copy && !p.y && (p.centered || !p.grad_bias));
}

// Tells the compiler what variant_for() has found. T is the branch's type.
template <Variant kVariant, typename T, typename Params>
FASTOPS_DEVICE void assume_variant(Params& p) {
  constexpr bool kIsForward = std::is_same_v<Params, NormParams>;
  if constexpr (kVariant != Variant::general) {
    p.y.dtype = kHalfDType<T>;
    p.weight.dtype = p.bias.dtype = is_plain(kVariant) ? kHalfDType<T> : DType::f32;
    if (kVariant != Variant::plain_rms_norm) p.casting = Casting::torch;
    if constexpr (!kIsForward) p.grad_h_copy.dtype = kHalfDType<T>;
  }
  if constexpr (is_plain(kVariant)) {
    p.centered = kVariant == Variant::plain_layer_norm;
    if (!p.centered) p.bias.data = nullptr;
    if constexpr (kIsForward) {
      p.residual.data = nullptr;
    } else {
      p.grad_summed.data = p.grad_h_copy.data = p.y.data = nullptr;
      if (!p.centered) p.partial_bias.data = nullptr;
    }
  }
}

template <Variant kVariant, typename Row, typename Params>
FASTOPS_DEVICE typename Row::Values times_weight(const Params& p, Slot s, const typename Row::Values& values) {
  if (kVariant == Variant::general && !p.weight) return values;
  const auto weight = Row::read(p.weight, s);
  return values * (p.casting == Casting::gemma ? weight + 1 : weight);
}

// From normalised values of a stream of type H to the result.
template <Variant kVariant, typename Row, typename H, typename Params>
FASTOPS_DEVICE typename Row::Values with_parameters(const Params& p, Slot s, typename Row::Values values) {
  if (p.casting == Casting::llama) values = pack<H>(values).unpack();
  values = times_weight<kVariant, Row>(p, s, values);
  if (p.bias) values += Row::read(p.bias, s);
  return values;
}

}  // namespace fastops
