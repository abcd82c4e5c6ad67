// A 16-byte store to global memory that stays one instruction. Beside a ragged path, nvcc may split a plain one in
// four.
#pragma once

#include "common/device.cuh"

namespace fastops::ptx {

FASTOPS_DEVICE void store_vector(void* place, const uint32_t (&words)[4]) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(place), "r"(words[0]), "r"(words[1]), "r"(words[2]),
               "r"(words[3])
               : "memory");
}

}  // namespace fastops::ptx
