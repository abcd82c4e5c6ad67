// The launchers of the single kernels. They are instantiated in units/, so that they build in parallel.
#pragma once

#include "gemm/scheduler.h"

namespace fastops::gemm {

void launch_simt(const Gpu& gpu, const Job& job);
void launch_skinny(const Gpu& gpu, Job job);

template <typename T>
void launch_sm80(const Gpu& gpu, const Job& job);

template <typename T, TileName kName>
void launch_sm90(const Gpu& gpu, const Job& job);

// Both jobs have this tile, and no cluster. Each tile gets a block of its own.
constexpr TileName kPairedTile = TileName::thin;
template <typename T>
void launch_sm90_pair(const Gpu& gpu, const Job& first, const Job& second);

// What tiles leave in the workspace. Either count may be 0.
struct Partials {
  const void* products;  // [1, or 2 if gated][splits][batch][m][n]
  const void* row_sums;  // [shares][m]
  int splits;
  int64_t shares;
};

// Adds them up, and runs the problem's epilogue on the products.
void launch_split_k_reduce(const Gpu& gpu, const Problem& p, const Partials& partials);

}  // namespace fastops::gemm
