// What the two paths offer to the launcher.
#pragma once

#include "narrow_mlp/narrow_mlp.h"

namespace fastops::narrow_mlp {

constexpr int kThreads = 256, kBlocksPerMultiprocessor = 2, kMaxSharedBytes = 99 * 1024;

namespace sm80 {

constexpr int kTileRows = 16 * kThreads / kWarpSize;
// A warp takes a layer's columns 32 at a time, and sums its weight gradient in patches of 16 by 32.
constexpr int kChunk = 32, kPatchRows = 16;

// The matrix that multiplies a strip, in the order in which lanes load it: see strip.cuh.
constexpr int packed_index(int width, int output, int input) {
  const int load = (input / kChunk * (width / kChunk) + output / kChunk) * 4 + output % 8 / 2;
  const int lane = (output % kChunk / 8 * 2 + output % 2) * 4 + input % kChunk / 8;
  return (load * kWarpSize + lane) * 8 + input % 8;
}

// Patch by patch, in the order of the accumulators.
constexpr int sum_index(int width, int output, int input) {
  const int mma = output / kPatchRows * (width / 8) + input / 8, lane = output % 8 * 4 + input % 8 / 2;
  return (mma * kWarpSize + lane) * 4 + output % 16 / 8 * 2 + input % 2;
}

// Backward exchanges two tiles between its warps, and keeps one for each hidden layer.
constexpr int backward_shared_bytes(int width, int stashed_layers) {
  return (2 + stashed_layers) * kTileRows * width * 2;
}

void forward(const Gpu& gpu, const Params& p);
void backward(const Gpu& gpu, const Params& p);
void backward_to_hidden(const Gpu& gpu, const Params& p, Buffer hidden, Buffer grad_hidden);

}  // namespace sm80

namespace simt {

constexpr int tile_rows(int accumulator_bytes) { return 64 / accumulator_bytes; }

void forward(const Gpu& gpu, const Params& p);
void backward(const Gpu& gpu, const Params& p);

}  // namespace simt

}  // namespace fastops::narrow_mlp
