// Spellings that every kernel uses.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "common/dtype.h"
#include "common/integer.h"

#define FASTOPS_DEVICE __device__ __forceinline__
// For long lambdas: a real call would spill their captures, and serialise wgmma.
#define FASTOPS_INLINE __attribute__((always_inline))
#define FASTOPS_UNROLL _Pragma("unroll")

namespace fastops {

constexpr unsigned kAllLanes = 0xffffffffu;

// The shuffle tells the compiler that the lanes agree, so what follows from it lives in uniform registers.
FASTOPS_DEVICE int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0); }

FASTOPS_DEVICE int64_t thread_in_grid() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

// An integer that a generic lambda can use as a template argument.
template <int kValue>
struct Constant {
  static constexpr int value = kValue;
  constexpr operator int() const { return kValue; }
};

template <int N, typename Visit>
FASTOPS_DEVICE void each_index(Visit&& visit) {
  FASTOPS_UNROLL
  for (int i = 0; i < N; ++i) visit(i);
}

// The same, with each index as a Constant.
template <int kCount, int kIndex = 0, typename Body>
FASTOPS_DEVICE void static_for(Body&& body) {
  if constexpr (kIndex < kCount) {
    body(Constant<kIndex>{});
    static_for<kCount, kIndex + 1>(body);
  }
}

}  // namespace fastops
