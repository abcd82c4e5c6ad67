// The tile shapes, as the plan sees them and as the kernels are compiled for them.
#pragma once

#include "gemm/gemm.h"

namespace fastops::gemm {

struct TileShape {
  int m, n;
  int stages;
  bool fuses_all;          // Otherwise only Fusion::none and Fusion::residual are compiled in.
  int consumers = 0;       // sm90: warpgroups that multiply
  bool ping_pong = false;  // sm90: each consumer has a tile of its own, rather than a part of the block's
};

constexpr TileShape shape_of(TileName name) {
  // clang-format off
  switch (name) {  //                  m    n  stages  fuses all  consumers  ping-pong
    case TileName::simt:      return {128, 128,   2,     false};
    case TileName::skinny:    return { 16,  16,   0,     false};
    case TileName::sm80:      return {128, 128,   3,     true};
    case TileName::wide:      return {128, 256,   4,     false,       2,       false};
    case TileName::ping_pong: return {128, 192,   4,     true,        2,       true};
    case TileName::square:    return {192, 192,   4,     false,       3,       false};
    case TileName::medium:    return {128, 128,   6,     false,       2,       false};
    case TileName::thin:      return { 64,  64,  12,     false,       1,       false};
  }
  // clang-format on
  return {};
}

// How much of k one stage holds.
constexpr int depth_of(TileName name, DType dtype) {
  if (name == TileName::simt) return dtype == DType::f64 ? 8 : 16;
  return 128 / size_of(dtype);
}

}  // namespace fastops::gemm
