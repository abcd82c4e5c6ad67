// The epilogue of both tensor-core paths. It stores a strip as the GEMM does, and below the diagonal its transpose too.
#pragma once

#include "gemm/triangle_scheduler.h"
#include "gemm/warp_epilogue.cuh"
#include "symmetric/symmetric.h"

namespace fastops::symmetric {

// A port that also writes each panel that it flushes to the other side of the diagonal.
template <typename Port>
struct MirroringPort : Port {
  f16* mirror;  // where the strip's first element goes, or null

  template <int kOutputs, bool kAligned, bool kFullWidth>
  FASTOPS_DEVICE void flush(const gemm::StagingPanel* panel, const gemm::Epilogue& e, const gemm::StripWindow& w,
                            int col) const {
    Port::template flush<kOutputs, kAligned, kFullWidth>(panel, e, w, col);
    if (mirror) gemm::drain_transposed(*panel, mirror + col * w.stride, w.stride, w.rows, 64);
  }
};

template <typename Port, int kStrips, int kValues>
FASTOPS_DEVICE void finish_strips(float (&accumulators)[kStrips][kValues], const gemm::Problem& p,
                                  const gemm::TriangleScheduler& scheduler, const Coefficients& coefficients,
                                  const gemm::Strips& at, Port& port) {
  if (at.col >= p.n) return;
  MirroringPort<Port> mirroring{port};
#pragma unroll 1
  for (int s = 0; s < kStrips && at.row + s * at.row_step < p.m; ++s) {
    const int64_t row = at.row + s * at.row_step;
    f16* const transposed = static_cast<f16*>(p.epilogue.outputs[0]) + (at.matrix * p.n + at.col) * p.n + row;
    mirroring.mirror = scheduler.is_mirrored(row, at.col) ? transposed : nullptr;
    const auto finish = [&]<typename Chain>(Chain) FASTOPS_INLINE {
      int to_diagonal = row - at.col;  // Fragments come 16 columns at a time, from the left.
      gemm::stream_strip<f16, Chain, true>(
          accumulators[0], p, at.matrix, row, at.col, mirroring, [&](auto& f) FASTOPS_INLINE {
            f.z *= coefficients.alpha;
            if constexpr (Chain::kInputs > 0) f.z += f.next_input() * coefficients.beta;
            if (to_diagonal == 0)
              each_index<8>(
                  [&](int i) { f.z[i] += accumulator_row(i) == accumulator_col(i) ? coefficients.gamma : 0; });
            to_diagonal -= 16;
          });
    };
    p.epilogue.inputs[0] ? finish(gemm::Chain<gemm::AddResidual>{}) : finish(gemm::Chain<>{});
    FASTOPS_UNROLL
    for (int i = 0; i < (kStrips - 1) * kValues; ++i)
      accumulators[i / kValues][i % kValues] = accumulators[i / kValues + 1][i % kValues];
  }
  port.next_set = mirroring.next_set;
}

}  // namespace fastops::symmetric
