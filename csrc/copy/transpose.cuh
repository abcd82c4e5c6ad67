// A copy whose source is contiguous along one dimension, and whose output along another.
//
// A block moves a 64 x 64 tile through shared memory, so that both its loads and its stores are 16-byte vectors in runs
// of at least 128 bytes. Bound by memory.
#pragma once

#include <optional>

#include "common/memory.cuh"
#include "common/runtime/launch.cuh"
#include "common/strided.h"

namespace fastops {

constexpr int kTile = 64, kTransposeThreads = 256;

// The operands are the output and the source. The output is contiguous along dimension 0, and the source along 1.
using Transpose = IndexSpace<2>;

inline std::optional<Transpose> as_transpose(IndexSpace<2> space) {
  constexpr int kShortestSide = 8;  // A thinner tile is mostly empty, and the cache serves a plain copy as well.
  if (space.strides[0][0] != 1 || space.strides[1][0] <= 1 || space.sizes[0] < kShortestSide) return std::nullopt;
  for (int dim = 1; dim < space.rank; ++dim) {
    if (space.strides[1][dim] != 1 || space.sizes[dim] < kShortestSide) continue;
    std::swap(space.sizes[1], space.sizes[dim]);
    for (auto& strides : space.strides) std::swap(strides[1], strides[dim]);
    return space;
  }
  return std::nullopt;
}

// Calls visit(step, line, place) for each of this thread's vectors in a tile.
template <int kWidth, typename Visit>
FASTOPS_DEVICE void each_tile_vector(Visit&& visit) {
  constexpr int kPerLine = kTile / kWidth, kLines = kTransposeThreads / kPerLine;
  FASTOPS_UNROLL
  for (int step = 0; step < kTile / kLines; ++step) {
    visit(step, step * kLines + threadIdx.x / kPerLine, threadIdx.x % kPerLine * kWidth);
  }
}

template <typename Out, typename In>
__global__ void __launch_bounds__(kTransposeThreads) transpose_kernel(const __grid_constant__ Transpose space) {
  constexpr int kInWidth = kVectorWidth<In>, kOutWidth = kVectorWidth<Out>;
  using A = Accumulator<Out>;
  __shared__ A tile[kTile][kTile + 1];  // The padding spreads a column over the banks.

  Out* out = static_cast<Out*>(space.data[0]);
  const In* source = static_cast<const In*>(space.data[1]);
  int sides[2];
  uint32_t rest = blockIdx.x;
  const auto advance = [&](int dim, int step) {
    const uint32_t extent = ceil_div(space.sizes[dim], step);
    const int64_t start = int64_t{rest % extent} * step;
    rest /= extent;
    out += start * space.strides[0][dim], source += start * space.strides[1][dim];
    return smaller(space.sizes[dim] - start, step);
  };
  sides[0] = advance(0, kTile), sides[1] = advance(1, kTile);
  for (int dim = 2; dim < space.rank; ++dim) advance(dim, 1);

  Packed<In, kInWidth> loaded[kTile * kTile / kInWidth / kTransposeThreads];
  each_tile_vector<kInWidth>([&](int step, int line, int place) {
    loaded[step] =
        load_packed<kInWidth>(source + line * space.strides[1][0] + place, line < sides[0] ? sides[1] - place : 0);
  });
  each_tile_vector<kInWidth>([&](int step, int line, int place) {
    FASTOPS_UNROLL
    for (int i = 0; i < kInWidth; ++i) tile[line][place + i] = loaded[step].unpack()[i];
  });
  __syncthreads();
  each_tile_vector<kOutWidth>([&](int, int line, int place) {
    const auto values = Vec<A, kOutWidth>::from([&](int i) { return tile[place + i][line]; });
    store(out + line * space.strides[0][1] + place, values, line < sides[1] ? sides[0] - place : 0);
  });
}

template <typename Out, typename In>
void launch_transpose(const Gpu& gpu, const Transpose& space) {
  int64_t blocks = 1;
  for (int dim = 0; dim < space.rank; ++dim) blocks *= ceil_div(space.sizes[dim], dim < 2 ? kTile : 1);
  launch(transpose_kernel<Out, In>, gpu, {.blocks = blocks, .threads = kTransposeThreads}, space);
}

}  // namespace fastops
