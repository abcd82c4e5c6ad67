#pragma once

#include "common/device.cuh"

namespace fastops::ptx {

constexpr int kAtomicFloats = 4;

inline void add_floats(float* place, const float* values) {
  if (reinterpret_cast<uintptr_t>(place) % (4 * kAtomicFloats)) emulator::fail("a misaligned atomic add");
  for (int i = 0; i < kAtomicFloats; ++i) place[i] += values[i];
}

}  // namespace fastops::ptx
