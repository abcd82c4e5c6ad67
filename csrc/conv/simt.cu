// The gathering kernels on FMA: exact float32 and float64, on any GPU. They fit Turing's 64 KB of shared memory.
//
// A thread owns the 8 by 8 results that mma.sync would give it, so each value that it reads feeds eight multiply-adds.
#include "conv/gather.cuh"

namespace fastops::conv {

struct FmaProduct {
  static constexpr bool kIsAvailable = true;
  static constexpr int kStages = 2, kClocksPerStage = 5000;

  template <typename Visit>
  static void with_tile(const Problem& p, Visit&& visit) {
    with_float_type(p.dtype, [&](auto element) { visit(element, Constant<64>{}); });
  }

  template <bool kTransposed, typename A, typename Stage>
  static FASTOPS_DEVICE void add(A (&results)[4][16], const Stage& stage, int m, int n) {
    using T = std::remove_cvref_t<decltype(stage.a.elements[0])>;
    constexpr int kRun = smaller(4, kVectorWidth<T>);
    // In float32, one long chain of additions would lose more than PyTorch's blocked sums do.
    constexpr bool kSumsApart = std::is_same_v<T, float>;
    A stage_sums[4][16] = {};
    auto& sums = kSumsApart ? stage_sums : results;
#pragma unroll 1
    for (int k = 0; k < kStageDepth<T>; k += kRun) {
      const auto run = [&](const auto& tile, int outer) FASTOPS_INLINE {
        if constexpr (kTransposed) {
          return Vec<A, kRun>::from([&](int i) { return widen(*tile.at(k + i, outer)); });
        } else {
          return load_aligned<kRun>(tile.at(outer, k)).unpack();
        }
      };
      Vec<A, kRun> b[8];
      FASTOPS_UNROLL
      for (int j = 0; j < 8; ++j) b[j] = run(stage.b, n + accumulator_col(j / 2 * 4 + j % 2));
      FASTOPS_UNROLL
      for (int i = 0; i < 8; ++i) {
        const Vec<A, kRun> a = run(stage.a, m + 8 * i + accumulator_row(0));
        FASTOPS_UNROLL
        for (int step = 0; step < kRun; ++step) {
          FASTOPS_UNROLL
          for (int j = 0; j < 8; ++j) sums[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2] += a[step] * b[j][step];
        }
      }
    }
    if constexpr (kSumsApart) {
      FASTOPS_UNROLL
      for (int i = 0; i < 64; ++i) results[i / 16][i % 16] += stage_sums[i / 16][i % 16];
    }
  }
};

Launchers simt_launchers() { return GatherLaunchers<FmaProduct>::all(); }

}  // namespace fastops::conv
