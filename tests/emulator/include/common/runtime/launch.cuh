#pragma once

#include <cstring>

#include "common/device.cuh"
#include "common/gpu.h"
#include "common/launch_shape.h"

namespace fastops {

template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), const Gpu&, const LaunchShape& shape, const Arguments&... arguments) {
  if (shape.blocks > 0) emulator::run(shape, [&] { kernel(arguments...); });
}

inline void fill_zero(const Gpu&, void* data, int64_t bytes) {
  if (bytes > 0) std::memset(data, 0, bytes);
}

template <typename T>
T* dynamic_shared() {
  return reinterpret_cast<T*>(emulator::current->block->shared);
}

}  // namespace fastops
