#pragma once

#include "gemm/tiles.h"
#include "linear_loss/linear_loss.h"

namespace fastops::linear_loss {

constexpr gemm::TileName kTile = gemm::TileName::ping_pong;
constexpr int kTileClasses = gemm::tile_shape(kTile).n;

// One token's part of one tile, without its target: the largest z, and the sum of exp(z - reference).
struct alignas(8) TileTotals {
  float largest, others;
};

// The same for Moments.
struct TileMoments {
  float weighted, squares, logits;
};

// Writes exp(z - reference) * cap'(z) to grad_logits, if there are any, and zero at each target. If the block has
// losses, it also writes totals[tokens][tiles], and with statistics as many moments. Otherwise the summaries are
// complete, and each row is multiplied by per_power and its upstream gradient. Given `only_if`, it does nothing if that
// is zero.
void exponentiate_product(const Gpu& gpu, const Block& block, const gemm::Problem& product, TileTotals* totals,
                          TileMoments* moments, const int* only_if);

}  // namespace fastops::linear_loss
