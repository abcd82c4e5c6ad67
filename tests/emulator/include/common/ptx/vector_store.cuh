#pragma once

#include <cstring>

#include "common/device.cuh"

namespace fastops::ptx {

inline void store_vector(void* place, const uint32_t (&words)[4]) {
  if (reinterpret_cast<uintptr_t>(place) % sizeof(words)) emulator::fail("a misaligned vector store");
  std::memcpy(place, words, sizeof(words));
}

}  // namespace fastops::ptx
