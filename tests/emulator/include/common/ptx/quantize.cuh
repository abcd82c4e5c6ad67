#pragma once

#include "common/device.cuh"

namespace fastops::ptx {

inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= uint32_t(bytes >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return result;
}

inline float sqrt_approx(float x) { return fpclassify(x) == FP_SUBNORMAL ? 0 : sqrtf(x); }

}  // namespace fastops::ptx
