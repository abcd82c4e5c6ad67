// The epilogue of both tensor-core paths, whose accumulators have the same layout.
//
// Each warp finishes its own strip of 16 rows, so no barrier is needed. A thread's values are scattered in
// pairs, so inputs and outputs pass through small panels of shared memory, 128 bytes wide, and global memory
// sees only whole lines. Inputs are fetched as many panels ahead as there are buffers.
#pragma once

#include "common/shared_tile.cuh"
#include "gemm/fusion.cuh"

namespace fastops::gemm {

constexpr int kStagingPanelBytes = 16 * 128;

// The part of a matrix that lies under a panel: `rows` and `cols` may exceed the panel, or be negative.
template <typename Out>
struct PanelWindow {
  static constexpr int kCols = 128 / sizeof(Out);
  using Panel = SharedTile<Out, 16, kCols>;
  int64_t offset, stride;
  int rows, cols;
  bool aligned;

  FASTOPS_DEVICE void fetch(Panel& panel, const void* matrix) const {
    const Out* source = static_cast<const Out*>(matrix) + offset;
    if (aligned) return panel.template fill_async<kWarpSize>(source, stride, rows, cols);
    each_element([&](int row, int col) { *panel.at(row, col) = source[row * stride + col]; });
  }

  FASTOPS_DEVICE void flush(const Panel& panel, void* matrix) const {
    Out* destination = static_cast<Out*>(matrix) + offset;
    if (aligned && (cols >= kCols || cols % Panel::kChunk == 0)) {
      return panel.template drain<kWarpSize>(destination, stride, rows, cols);
    }
    each_element([&](int row, int col) { destination[row * stride + col] = *panel.at(row, col); });
  }

  template <typename Visit>
  FASTOPS_DEVICE void each_element(Visit&& visit) const {
#pragma unroll 1
    for (int col = threadIdx.x % kWarpSize; col < smaller(cols, kCols); col += kWarpSize) {
#pragma unroll 2
      for (int row = 0; row < smaller(rows, 16); ++row) visit(row, col);
    }
  }
};

// Where a warp's strips lie. Strip s starts at row + s * row_step.
struct Strips {
  int64_t matrix, row, col;
  int row_step;
};

// Called before the mainloop, so that the epilogue finds its inputs in L2.
template <int kStrips, int kCols>
FASTOPS_DEVICE void prefetch_inputs(const Problem& p, const Strips& at) {
  const Epilogue& e = p.epilogue;
  const int lane = threadIdx.x % kWarpSize, element_bytes = size_of(e.dtype);
  const int64_t row = at.row + lane / 16 * at.row_step + lane % 16;
  if (!e.inputs[0] || lane >= 16 * kStrips || row >= p.m) return;
  const int64_t start = ((at.matrix * p.m + row) * e.stride + at.col) * element_bytes;
#pragma unroll 1
  for (int line = 0, end = smaller(p.n - at.col, kCols) * element_bytes; line < end; line += 128) {
    ptx::prefetch_to_l2(static_cast<const char*>(e.inputs[0]) + start + line);
    if (e.inputs[1]) ptx::prefetch_to_l2(static_cast<const char*>(e.inputs[1]) + start + line);
  }
}

// A lane reads two columns in each 64, and shuffles hand them to the threads that need them.
template <int kStrips, int kValues>
FASTOPS_DEVICE void add_bias(float (&accumulators)[kStrips][kValues], const Problem& p, int64_t col) {
  const int lane = threadIdx.x % kWarpSize;
  Vec<float, 2> mine[kValues / 32];
  with_pointer<float>(p.epilogue.bias, [&](const auto* bias) {
  FASTOPS_UNROLL
    for (int i = 0; i < kValues / 16; ++i) mine[i / 2][i % 2] = widen(bias[smaller(col + i / 2 * 64 + 2 * lane + i % 2, p.n - 1)]);
  });
  FASTOPS_UNROLL
  for (int i = 0; i < kValues; i += 4) {
    FASTOPS_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      const float bias = __shfl_sync(kAllLanes, mine[i / 32][odd], i % 32 + lane % 4);
      FASTOPS_UNROLL
      for (int s = 0; s < kStrips; ++s) accumulators[s][i + odd] += bias, accumulators[s][i + 2 + odd] += bias;
    }
  }
}

template <typename Out, typename Function, int kBuffers, int kValues>
FASTOPS_DEVICE void finish_strip(const float (&accumulators)[kValues], const Problem& p, int64_t matrix, int64_t row,
                                 int64_t col, void* staging) {
  using Window = PanelWindow<Out>;
  constexpr int kUsed = Function::kGated ? kValues / 2 : kValues;  // The second half is the up projection.
  constexpr int kPerPanel = Window::kCols / 2, kPanels = ceil_div(kUsed, kPerPanel);
  constexpr int kSets = kBuffers / Function::kOutputs;
  // Inputs are read in batches, because the compiler will not move a read above a write to the same panel.
  constexpr int kPairsAtOnce = 4;
  const Epilogue& e = p.epilogue;

  const auto misalignment = [](const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % 16; };
  const bool aligned = e.stride * sizeof(Out) % 16 == 0 && !(misalignment(e.inputs[0]) | misalignment(e.inputs[1]) | misalignment(e.outputs[0]));
  const int64_t offset = (matrix * p.m + row) * e.stride + col;
  const int rows = smaller(p.m - row, 16), cols = smaller(p.n - col, 2 * kUsed);
  const auto window = [&](int panel) {
    return Window{offset + panel * Window::kCols, e.stride, rows, cols - panel * Window::kCols, aligned};
  };
  // Output i overwrites input i.
  const auto buffer = [&](int panel, int i) -> auto& {
    return static_cast<typename Window::Panel*>(staging)[panel % kSets * Function::kOutputs + i];
  };
  const auto fetch = [&](int panel) FASTOPS_INLINE {
    if constexpr (Function::kInputs > 0) {
      FASTOPS_UNROLL
      for (int i = 0; i < Function::kInputs; ++i) {
        if (panel < kPanels) window(panel).fetch(buffer(panel, i), e.inputs[i]);
      }
      ptx::commit_copies();
    }
  };

  static_for<kSets>(fetch);
  static_for<kPanels>([&](auto panel) FASTOPS_INLINE {
    if constexpr (Function::kInputs > 0) ptx::await_copies<kSets - 1>(), __syncwarp();
    FASTOPS_UNROLL
    for (int first = 0; first < smaller(kPerPanel, kUsed - panel * kPerPanel); first += 2 * kPairsAtOnce) {
      Packed<Out, 2> inputs[kPairsAtOnce][2] = {};
      FASTOPS_UNROLL
      for (int j = 0; j < kPairsAtOnce * Function::kInputs; ++j) {
        inputs[j % kPairsAtOnce][j / kPairsAtOnce] = load_aligned<2>(buffer(panel, j / kPairsAtOnce).at_accumulator(first + j % kPairsAtOnce * 2));
      }
      FASTOPS_UNROLL
      for (int j = 0; j < kPairsAtOnce; ++j) {
        const auto result = [&](int odd) {
          const int at = panel * kPerPanel + first + 2 * j + odd;
          return Function::apply(accumulators[at], accumulators[at + kValues - kUsed], inputs[j][0].unpack()[odd], inputs[j][1].unpack()[odd]);
        };
        const auto even = result(0), odd = result(1);
        FASTOPS_UNROLL
        for (int i = 0; i < Function::kOutputs; ++i) {
          store_aligned(buffer(panel, i).at_accumulator(first + 2 * j), pack<Out>(Vec<float, 2>{even[i], odd[i]}));
        }
      }
    }
    __syncwarp();
    FASTOPS_UNROLL
    for (int i = 0; i < Function::kOutputs; ++i) {
      if (i == 0 || e.outputs[i]) window(panel).flush(buffer(panel, i), e.outputs[i]);
    }
    __syncwarp();
    fetch(panel + kSets);
  });
}

// `staging` is the warp's own kBuffers panels.
template <typename T, bool kFusesAll, int kBuffers, int kStrips, int kValues>
FASTOPS_DEVICE void finish_strips(float (&accumulators)[kStrips][kValues], const Problem& p, const Strips& at, void* staging) {
  if (at.col >= p.n) return;
  if (p.epilogue.bias) add_bias(accumulators, p, at.col);
  // The loop stays rolled, and moves each strip to the front, because the fusions are long.
#pragma unroll 1
  for (int s = 0; s < kStrips && at.row + s * at.row_step < p.m; ++s) {
    const auto finish = [&]<typename Out, typename Function>(Out, Function) FASTOPS_INLINE {
      finish_strip<Out, Function, kBuffers>(accumulators[0], p, at.matrix, at.row + s * at.row_step, at.col, staging);
    };
    if (is_half<T> && p.epilogue.dtype == DType::f32) {
      with_fusion<false>(p.epilogue, [&](auto function) FASTOPS_INLINE { finish(float{}, function); });
    } else {
      with_fusion<kFusesAll>(p.epilogue, [&](auto function) FASTOPS_INLINE { finish(T{}, function); });
    }
    FASTOPS_UNROLL
    for (int i = 0; i < (kStrips - 1) * kValues; ++i) accumulators[i / kValues][i % kValues] = accumulators[i / kValues + 1][i % kValues];
  }
}

}  // namespace fastops::gemm
