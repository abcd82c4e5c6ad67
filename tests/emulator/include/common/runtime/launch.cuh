#pragma once

#include <cstring>

#include "common/device.cuh"
#include "common/gpu.h"
#include "common/launch_shape.h"
#include "common/residency.h"

namespace fastops {

template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), const Gpu& gpu, const LaunchShape& shape, const Arguments&... arguments) {
  if (!blocks_that_fit(gpu, shape.shared_bytes)) throw std::runtime_error("emulator: too much shared memory");
  if (shape.cluster > 1 && gpu.capability < 90) throw std::runtime_error("emulator: this GPU has no clusters");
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
