// The tile shapes, as the plan sees them and as the kernels are compiled for them.
#pragma once

#include "common/dtype.h"
#include "common/residency.h"

namespace fastops::gemm {

enum class TileName { simt, skinny, sm80, wide, ping_pong, tf32_ping_pong, square, medium, thin };
constexpr int kTileNames = int(TileName::thin) + 1;

struct TileShape {
  int m, n;
  int stages;              // sm80: at most
  bool has_all_steps;      // Otherwise only the basic epilogue steps are compiled in, and those that ask for the tile.
  int consumers = 0;       // sm90: warpgroups that multiply
  bool ping_pong = false;  // sm90: each consumer has a tile of its own, rather than a part of the block's
};

constexpr TileShape tile_shape(TileName name) {
  // clang-format off
  switch (name) {  //                       m    n  stages  all steps  consumers  ping-pong
    case TileName::simt:           return {128, 128,   2,     false};
    case TileName::skinny:         return { 16,  16,   0,     true};
    case TileName::sm80:           return {128, 128,   3,     true};
    case TileName::wide:           return {128, 256,   4,     false,       2,       false};
    case TileName::ping_pong:      return {128, 192,   4,     true,        2,       true};
    case TileName::tf32_ping_pong: return {128, 128,   5,     true,        2,       true};
    case TileName::square:         return {192, 192,   4,     false,       3,       false};
    case TileName::medium:         return {128, 128,   6,     false,       2,       false};
    case TileName::thin:           return { 64,  64,  12,     true,        1,       false};
  }
  // clang-format on
  return {};
}

// Beside its stages, a block of the sm80 tile keeps a sum for each row.
constexpr Residency sm80_residency(const Gpu& gpu) {
  constexpr TileShape kTile = tile_shape(TileName::sm80);
  return {gpu, gpu.capability < 90 ? 2 : kTile.stages, kTile.stages, (kTile.m + kTile.n) * 128,
          kTile.m * sizeof(double)};
}

// How much of k one stage holds.
constexpr int depth_of(TileName name, DType dtype) {
  if (name == TileName::simt) return dtype == DType::f64 ? 8 : 16;
  return 128 / size_of(dtype);
}

}  // namespace fastops::gemm
