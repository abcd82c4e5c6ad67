// The epilogue of both tensor-core paths, whose accumulators have the same layout.
//
// Each warp finishes its own strip of 16 rows, so no barrier is needed. A thread's values are scattered in pairs, so
// inputs and outputs pass through small panels of shared memory, 128 bytes wide, and global memory sees only whole
// lines. Inputs are fetched as many panels ahead as there are buffers.
#pragma once

#include "gemm/panel_port.cuh"

namespace fastops::gemm {

// Where a warp's strips lie. Strip s starts at row + s * row_step.
struct Strips {
  int64_t matrix, row, col;
  int row_step;
};

// What apply_to_strip() works on: a warp's accumulators for 16 rows, laid out as accumulator_row() and
// accumulator_col() say.
template <typename T, TileName kTile, int kValues>
struct Strip {
  using Element = T;  // of the operands
  static constexpr int kCols = 2 * kValues;
  // Another warp holds the rest of the tile's width.
  static constexpr bool kHasNeighbor = kCols < tile_shape(kTile).n;
  static constexpr int kSpareRegisters = kTile == TileName::ping_pong ? 16 : 64;

  float (&z)[kValues];
  int64_t first_row, col, rows_in_all;
  StagingPanel *panel, *neighbors_panel;

  // The thread's upper or lower row. Rows past the end repeat the last.
  FASTOPS_DEVICE int64_t row(int half) const { return smaller(first_row + accumulator_row(2 * half), rows_in_all - 1); }

  // The left warp trades its right half for its neighbor's left half. Both must call this.
  FASTOPS_DEVICE void trade_halves() {
    static_assert(kHasNeighbor && kValues / 2 * kWarpSize * sizeof(float) <= sizeof(StagingPanel));
    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    const bool is_right = warp % 2;
    __syncwarp();
    FASTOPS_UNROLL
    for (int i = 0; i < kValues / 2; ++i)
      reinterpret_cast<float*>(panel)[i * kWarpSize + lane] = is_right ? z[i] : z[kValues / 2 + i];
    ptx::wait_at_barrier(1 + warp / 2, 2 * kWarpSize);
    FASTOPS_UNROLL
    for (int i = 0; i < kValues / 2; ++i) {
      const float theirs = reinterpret_cast<const float*>(neighbors_panel)[i * kWarpSize + lane];
      z[i] = is_right ? theirs : z[i], z[kValues / 2 + i] = is_right ? z[kValues / 2 + i] : theirs;
    }
    ptx::wait_at_barrier(1 + warp / 2, 2 * kWarpSize);
  }
};

// Runs the steps on 16 columns, from `col` of the panels and `first` of the accumulators. Output i overwrites input i.
template <typename Out, typename Chain, typename Port, int kValues, typename Apply>
FASTOPS_DEVICE void finish_columns(const float (&accumulators)[kValues], int first, StagingPanel* panels, int col,
                                   const Apply& apply_steps) {
  const auto place_of_floats = [&](int panel, int pair) {
    return reinterpret_cast<float*>(panels[panel].at(accumulator_row(2 * pair), 2 * (col + accumulator_col(2 * pair))));
  };
  Packed<Out, 8> inputs[kMostInputs] = {};
  FASTOPS_UNROLL
  for (int i = 0; i < Chain::kInputs; ++i) {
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

  if (Chain::kInputs > 0) __syncwarp();

  Vec<float, 8> up = {}, input_values[kMostInputs] = {}, outputs[kMostOutputs] = {};
  FASTOPS_UNROLL
  for (int j = 0; j < 8; ++j) {
    outputs[0][j] = accumulators[first + j];
    if constexpr (Chain::kIsGated) up[j] = accumulators[kValues / 2 + first + j];
  }
  FASTOPS_UNROLL
  for (int i = 0; i < Chain::kInputs; ++i) input_values[i] = inputs[i].unpack();
  Fragment<Out, float, 8> f{outputs[0], up, input_values, outputs + 1};
  apply_steps(f);

  FASTOPS_UNROLL
  for (int i = 0; i < Chain::kOutputs; ++i) {
    const Vec<float, 8>& values = outputs[i];
    if constexpr (is_half<Out>) {
      Port::put(panels[i], pack<Out>(values).words, col);
    } else {
      FASTOPS_UNROLL
      for (int pair = 0; pair < 4; ++pair)
        store_aligned(place_of_floats(i, pair), Packed<float, 2>{values[2 * pair], values[2 * pair + 1]});
    }
  }
}

// Streams a strip out through the panels, and calls apply_steps(fragment) on the way. With kAligned it has no code for
// ragged rows or for accumulation.
template <typename Out, typename Chain, bool kAligned, typename Port, int kValues, typename Apply>
FASTOPS_DEVICE void stream_strip(const float (&accumulators)[kValues], const Problem& p, int64_t matrix, int64_t row,
                                 int64_t col, Port& port, const Apply& apply_steps) {
  constexpr int kCols = Chain::kIsGated ? kValues : 2 * kValues;  // The second half is the up projection.
  constexpr int kUnits = sizeof(Out) / 2, kPanelCols = 64 / kUnits, kPanels = ceil_div(kCols, kPanelCols);
  // A set is the panels of all the inputs or outputs. One set drains while the others are filled.
  constexpr int kSetSize = larger(Chain::kInputs, Chain::kOutputs), kSets = Port::kBuffers / kSetSize;
  constexpr int kDraining = kSets > 2 ? 1 : 0;
  const Epilogue& e = p.epilogue;
  const StripWindow window{.matrix = matrix,
                           .row = row,
                           .col = col,
                           .units = kUnits,
                           .offset = ((matrix * p.m + row) * e.stride + col) * kUnits,
                           .stride = e.stride * kUnits,
                           .rows = static_cast<int>(smaller(p.m - row, 16)),
                           .cols = static_cast<int>(smaller(p.n - col, kCols)) * kUnits};
  const unsigned first_set = port.next_set;
  port.next_set = (first_set + kPanels) % kSets;
  const auto set_of = [&](int panel) { return port.buffers + (first_set + panel) % kSets * kSetSize; };
  const auto fetch = [&](int panel) FASTOPS_INLINE {
    FASTOPS_UNROLL
    for (int i = 0; i < Chain::kInputs; ++i) {
      if (panel < kPanels) port.template fetch<kAligned>(set_of(panel)[i], e.inputs[i], window, 64 * panel);
    }
    ptx::commit_copies();
  };

  static_for<kPanels>([&](auto panel) FASTOPS_INLINE {
    if constexpr (Chain::kInputs == 0) {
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
      finish_columns<Out, Chain, Port>(accumulators, (panel * kPanelCols + c) / 2, set_of(panel), c, apply_steps);
    port.publish();
    if (Chain::kOutputs == 1 || e.outputs[1]) {
      port.template flush<Chain::kOutputs, kAligned, kWidth == kPanelCols>(set_of(panel), e, window, 64 * panel);
    } else {
      port.template flush<1, kAligned, kWidth == kPanelCols>(set_of(panel), e, window, 64 * panel);
    }
    port.commit();
  });
}

// Runs a step if it is of the kind that takes what is given.
template <typename AnyStep, typename T, TileName kTile, int kValues>
FASTOPS_DEVICE void offer(const AnyStep& step, Strip<T, kTile, kValues>& strip) {
  if constexpr (AnyStep::kTakesStrips) apply_to_strip(step, strip);
}

template <typename AnyStep, typename Out>
FASTOPS_DEVICE void offer(const AnyStep& step, Fragment<Out, float, 8>& f) {
  if constexpr (!AnyStep::kTakesStrips) apply(step, f);
}

// Runs the problem's chain on a warp's accumulators, which have their bias. Steps that take strips come first.
// A kernel that never meets some chains lists the others.
template <typename T, TileName kTile, typename List = Chains, typename Port, int kStrips, int kValues>
FASTOPS_DEVICE void finish_strips(float (&accumulators)[kStrips][kValues], const Problem& p, const Strips& at,
                                  Port& port) {
  if (at.col >= p.n) return;
  const Epilogue& e = p.epilogue;
  // The commonest case gets a short copy of its own. In a small product, fetching cold code is much of the time.
  const bool is_plain_store =
      kTile != TileName::sm80 && e.has<Chain<>>() && e.dtype == p.dtype && port.aligned && !e.accumulates;
  // The loop stays rolled, and moves each strip to the front, because the chains are long.
#pragma unroll 1
  for (int s = 0; s < kStrips && at.row + s * at.row_step < p.m; ++s) {
    const int64_t row = at.row + s * at.row_step;
    const auto finish = [&]<typename Out, typename Chain>(Out, const Chain& chain) FASTOPS_INLINE {
      with_steps(chain, [&](const auto&... steps) FASTOPS_INLINE {
        [[maybe_unused]] Strip<T, kTile, kValues> strip{accumulators[0],         row, at.col, p.m, port.buffers,
                                                        port.neighbors_buffers()};
        (offer(steps, strip), ...);
        stream_strip<Out, Chain, !Chain::kIsBasic>(accumulators[0], p, at.matrix, row, at.col, port,
                                                   [&]([[maybe_unused]] auto& f)
                                                       FASTOPS_INLINE { (offer(steps, f), ...); });
      });
    };
    if (__builtin_expect(is_plain_store, true)) {
      stream_strip<T, Chain<>, true>(accumulators[0], p, at.matrix, row, at.col, port, [](auto&) {});
    } else {
      with_chain(
          e,
          [&]<typename Chain>(const Chain& chain) FASTOPS_INLINE {
            if constexpr (Chain::kIsBasic && is_half<T>) {
              if (e.dtype == DType::f32) return finish(float{}, chain);
            }
            if constexpr (Chain::is_compiled_for(kTile)) finish(T{}, chain);
          },
          List{});
    }
    FASTOPS_UNROLL
    for (int i = 0; i < (kStrips - 1) * kValues; ++i)
      accumulators[i / kValues][i % kValues] = accumulators[i / kValues + 1][i % kValues];
  }
}

}  // namespace fastops::gemm
