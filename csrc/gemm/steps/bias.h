// z += bias[col], and in a gated chain up += up_bias[col].
//
// Every epilogue may start with it, so it is in no chain: a kernel holds it once, and skips it if there is no bias.
#pragma once

#include "gemm/step.h"

namespace fastops::gemm {

struct Bias {
  const void *values = nullptr, *up_values = nullptr;  // Either may be null.
  DType dtype = DType::f32;

  constexpr explicit operator bool() const { return values || up_values; }
  constexpr Buffer buffer(bool up = false) const { return {const_cast<void*>(up ? up_values : values), dtype}; }
};

#if FASTOPS_DEVICE_CODE

// To `count` adjacent columns from `col` on.
template <typename A, int N>
FASTOPS_DEVICE void add_bias(const Bias& bias, bool up, Vec<A, N>& z, int64_t col, int count) {
  if (!bias.buffer(up)) return;
  if constexpr (N == 1) {
    z[0] += read<A>(bias.buffer(up), col);
  } else {
    z += with_pointer<A>(bias.buffer(up), [&](const auto* values) { return load<N>(values + col, count); });
  }
}

// For a warp's kCols columns of tensor-core accumulators, of which the second half is `up` if they are gated.
//
// A lane reads two columns in each 64, and shuffles hand them to the threads that need them. They stay as they were
// loaded until then, so that a mainloop can hide the wait.
template <int kCols>
struct BiasShare {
  uint32_t bits[kCols / 32] = {};

  FASTOPS_DEVICE BiasShare(const Bias& bias, bool is_gated, int64_t col, int64_t n) {
    if (!bias || col >= n) return;
    const auto fetch = [&]<typename Bits>(Bits) {
      const int lane = threadIdx.x % kWarpSize, width = is_gated ? kCols / 2 : kCols;
      const int last = smaller(n - col, width) - 1;
      FASTOPS_UNROLL
      for (int i = 0; i < kCols / 32; ++i) {
        const int place = i / 2 * 64 + 2 * lane + i % 2;
        const bool up = is_gated && place >= width;
        const Bits* values = bias.buffer(up).as<Bits>();
        if (!is_gated || values) bits[i] = (values + col)[smaller(up ? place - width : place, last)];
      }
    };
    bias.dtype == DType::f32 ? fetch(uint32_t{}) : fetch(uint16_t{});
  }

  template <int kStrips>
  FASTOPS_DEVICE void add_to(float (&accumulators)[kStrips][kCols / 2], const Bias& bias) const {
    if (!bias) return;
    const auto mine = Vec<float, kCols / 32>::from([&](int i) {
      return bias.dtype == DType::f16 ? widen(f16{uint16_t(bits[i])})
                                      : __uint_as_float(bits[i] << (bias.dtype == DType::bf16 ? 16 : 0));
    });
    FASTOPS_UNROLL
    for (int i = 0; i < kCols / 2; i += 4) {
      FASTOPS_UNROLL
      for (int odd = 0; odd < 2; ++odd) {
        const float value = __shfl_sync(kAllLanes, mine[i / 32 * 2 + odd], i % 32 + threadIdx.x % 4);
        FASTOPS_UNROLL
        for (int s = 0; s < kStrips; ++s) accumulators[s][i + odd] += value, accumulators[s][i + 2 + odd] += value;
      }
    }
  }
};

#endif

}  // namespace fastops::gemm
