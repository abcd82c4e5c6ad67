// The widest atomic add of floats that the GPU has.
#pragma once

#include "common/device.cuh"

namespace fastops::ptx {

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
constexpr int kAtomicFloats = 4;

FASTOPS_DEVICE void add_floats(float* place, const float* values) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(place), "f"(values[0]), "f"(values[1]),
               "f"(values[2]), "f"(values[3]));
}
#else
constexpr int kAtomicFloats = 1;

FASTOPS_DEVICE void add_floats(float* place, const float* values) { atomicAdd(place, *values); }
#endif

}  // namespace fastops::ptx
