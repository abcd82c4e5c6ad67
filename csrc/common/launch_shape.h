#pragma once

#include <cstdint>

namespace fastops {

// Grids are one-dimensional, because CUDA stops the other two dimensions at 65535.
struct LaunchShape {
  int64_t blocks;
  int threads;          // blockDim.x
  int thread_rows = 1;  // blockDim.y
  int shared_bytes = 0;
  int cluster = 1;
  // Lets the kernel start while the one before it drains. It must then call ptx::await_previous_kernel() before it
  // touches global memory.
  bool starts_early = false;
};

}  // namespace fastops
