// How many blocks share a multiprocessor. That has 228 KB of shared memory on the H100 and the B200, 164 KB on the
// A100, 100 KB on the other cards from Ampere on, and 64 KB on Turing.
#pragma once

#include "common/gpu.h"
#include "common/integer.h"

namespace fastops {

// From Ampere on, the driver keeps 1 KB for each block.
constexpr int blocks_that_fit(const Gpu& gpu, int block_bytes) {
  return gpu.shared_bytes / (block_bytes + (gpu.capability >= 80 ? 1024 : 0));
}

// The ring of a cp.async mainloop, in a kernel whose registers allow two blocks.
struct Residency {
  int stages, blocks, block_bytes;

  // A second block hides the first one's epilogue and barriers as well as its loads, so it is worth a third stage.
  constexpr Residency(const Gpu& gpu, int fewest_stages, int most_stages, int stage_bytes, int other_bytes = 0) {
    const auto blocks_with = [&](int count) { return blocks_that_fit(gpu, count * stage_bytes + other_bytes); };
    stages = blocks_with(most_stages) < 2 && blocks_with(fewest_stages) >= 2 ? fewest_stages : most_stages;
    blocks = smaller(blocks_with(stages), 2);
    block_bytes = stages * stage_bytes + other_bytes;
  }
};

}  // namespace fastops
