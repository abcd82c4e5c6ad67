// The launchers of the single kernels. Each instantiation has a translation unit, so that they build in parallel.
#pragma once

#include "gemm/schedule.h"

namespace fastops::gemm {

void launch_simt(const Gpu& gpu, const Job& job);
void launch_skinny(const Gpu& gpu, const Job& job);

template <typename T>
void launch_sm80(const Gpu& gpu, const Job& job);

template <typename T, TileName kName>
void launch_sm90(const Gpu& gpu, const Job& job);

// Runs the problem's epilogue on `partial`: [1, or 2 if gated][splits][batch][m][n].
void launch_finish(const Gpu& gpu, const Problem& p, const void* partial, int splits);

// out[m] = sum of partial[shares][m]
void launch_row_sum_finish(const Gpu& gpu, Buffer partial, Buffer out, int64_t shares, int64_t m);

}  // namespace fastops::gemm
