// What an FP8 product adds to the GEMM's epilogue: the operands' scales before it, and the results' scales after it.
#pragma once

#include "float8/product.h"
#include "float8/scale.cuh"
#include "gemm/warp_epilogue.cuh"

namespace fastops::float8 {

// Multiplies a warp's accumulators by the scales of their rows and columns. The second half is `up` if they are gated.
template <int kStrips, int kValues>
FASTOPS_DEVICE void apply_scales(float (&accumulators)[kStrips][kValues], const Scaling& scaling,
                                 const gemm::Problem& p, const gemm::Strips& at) {
  const auto& [a, b, b_up, stages, measured] = scaling;
  const bool is_gated = p.epilogue.chain.is_gated;
  if (at.col >= p.n) return;  // Also, only behind a branch does ptxas scale them in place.
  if (!a.is_rowwise) {
    const float halves[] = {*a.values * *b.values, *a.values * *(is_gated ? b_up : b).values};
    each_index<kStrips>(
        [&](int s) { each_index<kValues>([&](int i) { accumulators[s][i] *= halves[i >= kValues / 2]; }); });
    return;
  }
  const gemm::BiasShare<2 * kValues> of_columns({b.values, b_up.values}, is_gated, at.col, p.n);
  each_index<2 * kStrips>([&](int half) {
    const float of_row = a.values[smaller(at.row + half / 2 * at.row_step + accumulator_row(2 * half), p.m - 1)];
    each_index<kValues / 2>([&](int i) { accumulators[half / 2][i / 2 * 4 + half % 2 * 2 + i % 2] *= of_row; });
  });
  each_index<kValues / 2>([&](int pair) {
    const int i = pair / 2 * 4, odd = pair % 2;
    const float of_column =
        __uint_as_float(__shfl_sync(kAllLanes, of_columns.bits[i / 32 * 2 + odd], i % 32 + threadIdx.x % 4));
    each_index<kStrips>(
        [&](int s) { accumulators[s][i + odd] *= of_column, accumulators[s][i + 2 + odd] *= of_column; });
  });
}

// Also finds the scales of what it stores. The panels hold the values as they were rounded, and the window says which
// of them exist. Each strip reports for itself, since there is no register to spare between two.
template <typename T, typename Port>
struct MeasuringPort : Port {
  const Scaling& scaling;
  Amax<T> amax[kMostMeasured];

  template <int kOutputs, bool kAligned, bool kFullWidth>
  FASTOPS_DEVICE void flush(const gemm::StagingPanel* panels, const gemm::Epilogue& e, const gemm::StripWindow& w,
                            int col) {
    Port::template flush<kOutputs, kAligned, kFullWidth>(panels, e, w, col);
    if (col == 0) amax[0] = amax[1] = {};
    const int lane = ptx::lane_afresh(), row = lane / 8, c = lane % 8 * 8;
    each_index<kAligned ? smaller(kOutputs, kMostMeasured) : 0>([&](int i) {
      if (!scaling.measured[i] || col >= w.cols) return;
      each_index<4>([&](int pass) {
        if (row + 4 * pass < w.rows && col + c < w.cols)
          amax[i].see(load_aligned<8>(reinterpret_cast<const T*>(panels[i].at(row + 4 * pass, c))));
      });
      if (col + 64 < w.cols) return;
      const uint32_t largest = amax[i].of_warp();
      if (lane == 0) raise_scale(scaling.measured[i], largest);
    });
  }
};

template <typename T, gemm::TileName kTile, typename Port, typename Accumulators>
FASTOPS_DEVICE void finish_strips(Accumulators& accumulators, const Scaling& scaling, const gemm::Problem& p,
                                  const gemm::Strips& at, Port& port) {
  using namespace gemm;
  // Another FP8 product reads the results of these. RoPE has no registers for the measuring port.
  using Measured =
      ChainList<Chain<MulDerivatives<1>>, Chain<MulDerivatives<2>>, Chain<Activate>, Chain<Activate, Gate>>;
  using Others = ChainList<Chain<>, Chain<AddResidual>, Chain<Rope>>;
  if constexpr (tile_shape(kTile).has_all_steps) {
    if (!p.epilogue.chain.is_basic && !p.epilogue.has<Chain<Rope>>()) {
      MeasuringPort<T, Port> measuring{port, scaling};
      gemm::finish_strips<T, kTile, Measured>(accumulators, p, at, measuring);
      port.next_set = measuring.next_set;
      return;
    }
  }
  gemm::finish_strips<T, kTile, Others>(accumulators, p, at, port);
}

}  // namespace fastops::float8
