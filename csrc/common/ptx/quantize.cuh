// For kernels on 8-bit values, which memory leaves few instructions for each element.
#pragma once

#include "common/device.cuh"

namespace fastops::ptx {

// Each hexadecimal digit of `selector` picks a byte of the result: 0 to 3 from `low`, and 4 to 7 from `high`.
FASTOPS_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  return __byte_perm(low, high, selector);
}

// Within two units in the last place. It flushes subnormals to zero.
FASTOPS_DEVICE float sqrt_approx(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace fastops::ptx
