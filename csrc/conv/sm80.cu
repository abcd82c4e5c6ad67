// The gathering kernels on mma.sync, for float16, bfloat16 and TF32. Three stages take at most 96 KB.
#include "conv/gather.cuh"

namespace fastops::conv {

struct MmaProduct {
  static constexpr bool kIsAvailable = ptx::kHasSm80;
  static constexpr int kStages = 3, kClocksPerStage = 1750;

  template <typename Visit>
  static void with_tile(const Problem& p, Visit&& visit) {
    with_tensor_core_type(p.dtype, [&](auto element) {
      p.out_channels <= 64 ? visit(element, Constant<64>{}) : visit(element, Constant<128>{});
    });
  }

  template <bool kTransposed, typename Stage>
  static FASTOPS_DEVICE void add(float (&results)[4][16], const Stage& stage, int m, int n) {
    using T = std::remove_cvref_t<decltype(stage.a.elements[0])>;
    FASTOPS_UNROLL
    for (int k = 0; k < kStageDepth<T>; k += kStageDepth<T> / 4) {
      uint32_t a[4], b[2][4];
      stage.b.template load_b<kTransposed>(b[0], n, k);
      stage.b.template load_b<kTransposed>(b[1], n + 16, k);
      FASTOPS_UNROLL
      for (int strip = 0; strip < 4; ++strip) {
        stage.a.template load_a<kTransposed>(a, m + 16 * strip, k);
        FASTOPS_UNROLL
        for (int j = 0; j < 4; ++j)
          ptx::mma<T>(results[strip] + 4 * j, a, b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
      }
    }
  }
};

Launchers sm80_launchers() { return GatherLaunchers<MmaProduct>::all(); }

}  // namespace fastops::conv
