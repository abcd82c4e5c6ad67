// The GEMM's Hopper mainloop, with a residual, ReLU and its signs in the epilogue.
//
// k is short, so it is bound by memory: the residual is read, and the result is written.
#include "common/activation.cuh"
#include "folding/folding.h"
#include "gemm/sm90.cuh"

namespace fastops::folding {

// The square ping-pong tile, which keeps the most of the residual in flight. Asking L2 for it ahead is slower.
template <typename T>
using Operands = gemm::TmaOperands<T, gemm::TileName::tf32_ping_pong>;

// A port that also takes the signs of each panel that it flushes. A lane has half a row, and so one word.
template <typename Port>
struct SigningPort : Port {
  uint32_t* signs;

  template <int kOutputs, bool kAligned, bool kFullWidth>
  FASTOPS_DEVICE void flush(const gemm::StagingPanel* panel, const gemm::Epilogue& e, const gemm::StripWindow& w,
                            int col) const {
    Port::template flush<kOutputs, kAligned, kFullWidth>(panel, e, w, col);
    const int row = threadIdx.x % 16, first = threadIdx.x / 16 % 2 * 32;
    uint32_t word = 0;
    each_index<4>([&](int chunk) {
      const auto values = load_aligned<8>(panel->at(row, first + 8 * chunk));
      each_index<8>([&](int i) { word |= uint32_t{values.get(i).bits != 0} << (8 * chunk + i); });
    });
    if (row < w.rows && col + first < w.cols) signs[uint64_t(w.offset + row * w.stride + col + first) / 32] = word;
  }
};

template <typename T>
__global__ void __launch_bounds__(gemm::Sm90<Operands<T>>::kThreadBound, 1)
    rectified_product_kernel(const __grid_constant__ gemm::Job job, const __grid_constant__ Operands<T> operands,
                             const __grid_constant__ gemm::OutputMaps outputs, uint32_t* signs) {
  if constexpr (ptx::kHasSm90 && sizeof(T) > 0) {  // Only a test that depends on a type discards the body.
    using Mainloop = gemm::Sm90<Operands<T>>;
    Mainloop::run(job, operands, outputs, [&](auto& accumulators, const gemm::Strips& at, auto& port) FASTOPS_INLINE {
      SigningPort<typename Mainloop::Port> signing{port, signs};
      static_for<Mainloop::kStrips>([&](auto strip) FASTOPS_INLINE {
        const int64_t row = at.row + strip * at.row_step;
        const auto finish = [&]<typename Chain>(Chain) FASTOPS_INLINE {
          gemm::stream_strip<T, Chain, true>(accumulators[strip], job.p, 0, row, at.col, signing, [](auto& f) {
            if constexpr (Chain::kInputs > 0) f.z += f.next_input();
            f.z = f.z.map([](float z) { return Relu::at(z).value; });
          });
        };
        if (row < job.p.m)
          job.p.epilogue.inputs[0] ? finish(gemm::Chain<gemm::AddResidual>{}) : finish(gemm::Chain<>{});
      });
      port.next_set = signing.next_set;
    });
  }
}

void rectified_product(const Gpu& gpu, const gemm::Problem& p, uint32_t* signs) {
  const gemm::Job job{p, {p, {.tile = Operands<bf16>::kTile}}, true};
  launch(rectified_product_kernel<bf16>, gpu, gemm::Sm90<Operands<bf16>>::launch_shape(gpu, job.scheduler), job,
         Operands<bf16>(gpu, job.p), gemm::OutputMaps(gpu, job), signs);
}

}  // namespace fastops::folding
