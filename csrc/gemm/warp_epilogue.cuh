// The epilogue of both tensor-core paths, whose accumulators have the same layout.
//
// Each warp finishes its own strip of 16 rows, so no barrier is needed. A thread's values are scattered in pairs, so
// inputs and outputs pass through small panels of shared memory, 128 bytes wide, and global memory sees only whole
// lines. Inputs are fetched as many panels ahead as there are buffers.
#pragma once

#include "gemm/fusion.cuh"
#include "gemm/panel_port.cuh"

namespace fastops::gemm {

// Where a warp's strips lie. Strip s starts at row + s * row_step.
struct Strips {
  int64_t matrix, row, col;
  int row_step;
};

// A lane reads two columns in each 64, and shuffles hand them to the threads that need them. They stay as they were
// loaded until then, so that a mainloop can hide the wait.
template <int kCols>
struct BiasShare {
  uint32_t bits[kCols / 32] = {};

  FASTOPS_DEVICE BiasShare(const Problem& p, int64_t col) {
    const Buffer bias = p.epilogue.bias;
    if (!bias || col >= p.n) return;
    const auto fetch = [&](const auto* first) {
      const int lane = threadIdx.x % kWarpSize, last = smaller(p.n - col, kCols) - 1;
      FASTOPS_UNROLL
      for (int i = 0; i < kCols / 32; ++i) bits[i] = first[smaller(i / 2 * 64 + 2 * lane + i % 2, last)];
    };
    bias.dtype == DType::f32 ? fetch(bias.as<uint32_t>() + col) : fetch(bias.as<uint16_t>() + col);
  }

  template <int kStrips>
  FASTOPS_DEVICE void add_to(float (&accumulators)[kStrips][kCols / 2], const Problem& p) const {
    if (!p.epilogue.bias) return;
    const DType dtype = p.epilogue.bias.dtype;
    const auto mine = Vec<float, kCols / 32>::from([&](int i) {
      return dtype == DType::f16 ? widen(f16{uint16_t(bits[i])})
                                 : __uint_as_float(bits[i] << (dtype == DType::bf16 ? 16 : 0));
    });
    FASTOPS_UNROLL
    for (int i = 0; i < kCols / 2; i += 4) {
      FASTOPS_UNROLL
      for (int odd = 0; odd < 2; ++odd) {
        const float bias = __shfl_sync(kAllLanes, mine[i / 32 * 2 + odd], i % 32 + threadIdx.x % 4);
        FASTOPS_UNROLL
        for (int s = 0; s < kStrips; ++s) accumulators[s][i + odd] += bias, accumulators[s][i + 2 + odd] += bias;
      }
    }
  }
};

// Runs the fusion on 16 columns, from `col` of the panels and `first` of the accumulators. Output i overwrites input i.
template <typename Out, typename Function, typename Port, int kValues>
FASTOPS_DEVICE void finish_columns(const float (&accumulators)[kValues], int first, StagingPanel* panels, int col) {
  const auto place_of_floats = [&](int panel, int pair) {
    return reinterpret_cast<float*>(panels[panel].at(accumulator_row(2 * pair), 2 * (col + accumulator_col(2 * pair))));
  };
  Packed<Out, 8> inputs[2] = {};
  FASTOPS_UNROLL
  for (int i = 0; i < Function::kInputs; ++i) {
    if constexpr (is_half<Out>) {
      panels[i].load_a(inputs[i].words, 0, col);
    } else {
      FASTOPS_UNROLL
      for (int pair = 0; pair < 4; ++pair) {
        const auto two = load_aligned<2>(place_of_floats(i, pair));
        inputs[i].words[2 * pair] = two.words[0], inputs[i].words[2 * pair + 1] = two.words[1];
      }
    }
  }

  if (Function::kInputs > 0) __syncwarp();

  Vec<float, 8> outputs[Function::kOutputs];
  FASTOPS_UNROLL
  for (int j = 0; j < 8; ++j) {
    const float z = accumulators[first + j], up = Function::kGated ? accumulators[kValues / 2 + first + j] : 0;
    const auto result = Function::template apply<Out>(z, up, inputs[0].unpack()[j], inputs[1].unpack()[j]);
    FASTOPS_UNROLL
    for (int i = 0; i < Function::kOutputs; ++i) outputs[i][j] = result[i];
  }

  FASTOPS_UNROLL
  for (int i = 0; i < Function::kOutputs; ++i) {
    if constexpr (is_half<Out>) {
      Port::put(panels[i], pack<Out>(outputs[i]).words, col);
    } else {
      FASTOPS_UNROLL
      for (int pair = 0; pair < 4; ++pair) {
        store_aligned(place_of_floats(i, pair), Packed<float, 2>{outputs[i][2 * pair], outputs[i][2 * pair + 1]});
      }
    }
  }
}

template <typename Out, typename Function, typename Port, int kValues>
FASTOPS_DEVICE void finish_strip(const float (&accumulators)[kValues], const Problem& p, int64_t matrix, int64_t row,
                                 int64_t col, Port& port) {
  constexpr int kCols = Function::kGated ? kValues : 2 * kValues;  // The second half is the up projection.
  constexpr int kUnits = sizeof(Out) / 2, kPanelCols = 64 / kUnits, kPanels = ceil_div(kCols, kPanelCols);
  // A set is the panels of all the outputs. One set drains while the others are filled.
  constexpr int kSets = Port::kBuffers / Function::kOutputs, kDraining = kSets > 2 ? 1 : 0;
  constexpr bool kAligned = !std::is_same_v<Function, Plain> && !std::is_same_v<Function, AddResidual>;
  const Epilogue& e = p.epilogue;
  const StripWindow window{.matrix = matrix,
                           .row = row,
                           .col = col * kUnits,
                           .offset = ((matrix * p.m + row) * e.stride + col) * kUnits,
                           .stride = e.stride * kUnits,
                           .rows = static_cast<int>(smaller(p.m - row, 16)),
                           .cols = static_cast<int>(smaller(p.n - col, kCols)) * kUnits};
  const unsigned first_set = port.next_set;
  port.next_set = (first_set + kPanels) % kSets;
  const auto set_of = [&](int panel) { return port.buffers + (first_set + panel) % kSets * Function::kOutputs; };
  const auto fetch = [&](int panel) FASTOPS_INLINE {
    FASTOPS_UNROLL
    for (int i = 0; i < Function::kInputs; ++i) {
      if (panel < kPanels) port.template fetch<kAligned>(set_of(panel)[i], e.inputs[i], window, 64 * panel);
    }
    ptx::commit_copies();
  };

  static_for<kPanels>([&](auto panel) FASTOPS_INLINE {
    if constexpr (Function::kInputs == 0) {
      port.template reclaim<kSets - 1>();
    } else {
      constexpr int kAhead = kSets - kDraining - 1;
      port.template reclaim<kDraining>();
      if constexpr (panel.value == 0) static_for<kAhead>(fetch);
      fetch(panel + kAhead);
      ptx::await_copies<kAhead>();
      __syncwarp();
    }
    constexpr int kWidth = smaller(kPanelCols, kCols - panel.value * kPanelCols);
    FASTOPS_UNROLL
    for (int c = 0; c < kWidth; c += 16)
      finish_columns<Out, Function, Port>(accumulators, (panel * kPanelCols + c) / 2, set_of(panel), c);
    port.publish();
    if (Function::kOutputs == 1 || e.outputs[1]) {
      port.template flush<Function::kOutputs, kAligned, kWidth == kPanelCols>(set_of(panel), e, window, 64 * panel);
    } else {
      port.template flush<1, kAligned, kWidth == kPanelCols>(set_of(panel), e, window, 64 * panel);
    }
    port.commit();
  });
}

template <typename T, bool kFusesAll, typename Port, int kStrips, int kValues>
FASTOPS_DEVICE void finish_strips(float (&accumulators)[kStrips][kValues], const Problem& p, const Strips& at,
                                  Port& port) {
  if (at.col >= p.n) return;
  // The loop stays rolled, and moves each strip to the front, because the fusions are long.
#pragma unroll 1
  for (int s = 0; s < kStrips && at.row + s * at.row_step < p.m; ++s) {
    const auto finish = [&]<typename Out, typename Function>(Out, Function) FASTOPS_INLINE {
      finish_strip<Out, Function>(accumulators[0], p, at.matrix, at.row + s * at.row_step, at.col, port);
    };
    if (is_half<T> && p.epilogue.dtype == DType::f32) {
      with_fusion<false>(p.epilogue, [&](auto function) FASTOPS_INLINE { finish(float{}, function); });
    } else {
      with_fusion<kFusesAll>(p.epilogue, [&](auto function) FASTOPS_INLINE { finish(T{}, function); });
    }
    FASTOPS_UNROLL
    for (int i = 0; i < (kStrips - 1) * kValues; ++i)
      accumulators[i / kValues][i % kValues] = accumulators[i / kValues + 1][i % kValues];
  }
}

}  // namespace fastops::gemm
