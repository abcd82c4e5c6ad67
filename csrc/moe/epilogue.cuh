// The epilogues of both tensor-core paths. A tile's rows end with its group, and the next row is another block's.
#pragma once

#include "common/reduce.cuh"
#include "gemm/warp_epilogue.cuh"
#include "moe/gate.cuh"
#include "moe/moe.h"

namespace fastops::moe {

using gemm::StagingPanel;
using gemm::Strips;

// Calls finish(row) for each of a warp's strips that starts before `end`, with that strip as strips[0]. The loop stays
// rolled.
template <typename Value, int kStrips, int kValues, typename Finish>
FASTOPS_DEVICE void each_strip(Value (&strips)[kStrips][kValues], const Strips& at, int64_t end, Finish&& finish) {
#pragma unroll 1
  for (int s = 0; s < kStrips && at.row + s * at.row_step < end; ++s) {
    finish(at.row + s * at.row_step);
    each_index<(kStrips - 1) * kValues>(
        [&](int i) { strips[i / kValues][i % kValues] = strips[i / kValues + 1][i % kValues]; });
  }
}

// TMA would not stop at the end of a group, so a strip that reaches it leaves by plain stores.
template <typename Port>
struct ClippingPort : Port {
  template <int kOutputs, bool kAligned, bool kFullWidth>
  FASTOPS_DEVICE void flush(const StagingPanel* panel, const gemm::Epilogue& e, const gemm::StripWindow& w,
                            int col) const {
    using Plain = gemm::CopyPort<Port::kBuffers>;
    if (std::is_same_v<Port, Plain> || w.rows == 16) return Port::template flush<1, true, true>(panel, e, w, col);
    Plain::template flush<1, true, true>(panel, e, w, col);
  }
};

template <typename Port>
struct TransposingPort : Port {
  f16* destination;  // of the strip's first element

  template <int kOutputs, bool kAligned, bool kFullWidth>
  FASTOPS_DEVICE void flush(const StagingPanel* panel, const gemm::Epilogue& e, const gemm::StripWindow& w,
                            int col) const {
    gemm::drain_transposed(*panel, destination + col * e.stride, e.stride, w.rows, w.cols - col);
  }
};

template <typename Out, typename Port, int kValues>
FASTOPS_DEVICE void stream_through(Port through, const float (&strip)[kValues], const gemm::Problem& p, int64_t matrix,
                                   int64_t row, int64_t col, int& next_set) {
  gemm::stream_strip<Out, gemm::Chain<>, true>(strip, p, matrix, row, col, through, [](auto&) {});
  next_set = through.next_set;
}

// Stores the product, in T or in float32.
template <typename T, Grouping kGrouping, typename Port, int kStrips, int kValues>
FASTOPS_DEVICE void store_strips(float (&accumulators)[kStrips][kValues], gemm::Problem p, bool transposes,
                                 const Strips& at, Port& port) {
  constexpr bool kByRows = kGrouping == Grouping::rows;
  if (at.col >= p.n) return;
  if (kByRows) p.m = at.matrix;
  const int64_t matrix = kByRows ? 0 : at.matrix, stride = p.epilogue.stride;
  const auto store = [&]<typename Out>(Out, int64_t row) FASTOPS_INLINE {
    const float (&strip)[kValues] = accumulators[0];
    if (kByRows || !transposes) {
      using Through = std::conditional_t<kByRows, ClippingPort<Port>, Port>;
      return stream_through<Out>(Through{port}, strip, p, matrix, row, at.col, port.next_set);
    }
    Out* corner = static_cast<Out*>(p.epilogue.outputs[0]) + (matrix * p.n + at.col) * stride + row;
    if constexpr (is_half<Out>) {
      const TransposingPort<Port> through{port, reinterpret_cast<f16*>(corner)};
      stream_through<Out>(through, strip, p, matrix, row, at.col, port.next_set);
    } else {  // The eight lanes that hold a column fill a sector.
      const int rows = smaller(p.m - row, 16), cols = smaller(p.n - at.col, 2 * kValues);
      Out* next = corner + accumulator_col(0) * stride + accumulator_row(0);
      each_index<kValues>([&](int i) {
        if (accumulator_row(i) < rows && accumulator_col(i) < cols) next[i % 2 * stride + i / 2 % 2 * 8] = strip[i];
        if (i % 4 == 3) next += 8 * stride;
      });
    }
  };
  const auto finish = [&](int64_t row) FASTOPS_INLINE {
    if (is_half<T> && p.epilogue.dtype == DType::f32) return store(float{}, row);
    store(T{}, row);
  };
  each_strip(accumulators, at, p.m, finish);
}

// The gate's epilogues round the accumulators, which frees half their registers. Each strip then goes into the panels,
// and is read back by rows, so that short rolled loops serve either layout and any activation. Every lane takes each
// loop equally often, or ptxas would keep the mainloop's state out of the uniform registers.
template <typename T, int kCols>
struct StagedStrip {
  using Vector = GateVector<T, true>;
  static constexpr int kSize = Vector::kSize;

  const Gate& gate;
  const StagingPanel* panels;
  int64_t first_row, end, first_col;

  FASTOPS_DEVICE Packed<T, kSize> at(int row, int col) const {
    return load_aligned<kSize>(reinterpret_cast<const T*>(panels[col / 64].at(row, col % 64)));
  }

  // The strip holds preactivations: for halves, those of the gate and then those of up.
  FASTOPS_DEVICE void forward() const {
    constexpr int kWidth = kCols / 2, kVectors = kWidth / kSize;
    const int64_t hidden_col = gate.layout == GateLayout::interleaved ? first_col / 2 : first_col;
#pragma unroll 1
    for (int pass = 0; pass < 16 * kVectors / kWarpSize; ++pass) {
      const unsigned i = pass * kWarpSize + threadIdx.x % kWarpSize;
      const int row = i / kVectors, col = i % kVectors * kSize;
      const Vector vector{gate, first_row + row, hidden_col + col};
      if (vector.row >= end || vector.col >= gate.width) continue;
      const auto part = [&](int which) { return at(row, Vector::start_of(gate.layout, which, col, kWidth)); };
      const typename Vector::Pair preactivations{part(0), part(1)};
      if (gate.preactivations) vector.store_pair(gate.preactivations, preactivations);
      vector.forward(preactivations);
    }
  }

  // The strip holds the hidden values' gradient. Eight lanes take a row, and load all of it before they use any.
  FASTOPS_DEVICE void backward() const {
    constexpr int kPanels = kCols / 64;
    const int lane = threadIdx.x % kWarpSize, col = lane % 8 * kSize;
#pragma unroll 1
    for (int pass = 0; pass < 4; ++pass) {
      const int row = 4 * pass + lane / 8;
      const auto vector_in = [&](int panel) { return Vector{gate, first_row + row, first_col + 64 * panel + col}; };
      const bool has_row = first_row + row < end;
      const int live_panels = has_row ? smaller(ceil_div(gate.width - first_col - col, 64), kPanels) : 0;
      typename Vector::Pair preactivations[kPanels] = {};
      each_index<kPanels>([&](int panel) {
        if (panel < live_panels) preactivations[panel] = vector_in(panel).load_preactivations();
      });
      const float weight = has_row ? read<float>(gate.weights, gate.slots[first_row + row]) : 0;
      float dot = 0;
#pragma unroll 1
      for (int panel = 0; panel < kPanels; ++panel) {
        if (panel < live_panels)
          dot += vector_in(panel).backward(preactivations[0], at(row, 64 * panel + col).unpack(), weight);
        each_index<kPanels - 1>([&](int i) { preactivations[i] = preactivations[i + 1]; });
      }
      dot = reduce_lanes<Sum>(dot, 8);
      if (gate.dots && has_row && col == 0) *gate.dots.at<float>(first_row + row, unsigned(first_col) / kCols) = dot;
    }
  }
};

template <typename T, typename Port, int kStrips, int kValues>
FASTOPS_DEVICE void gate_strips(float (&accumulators)[kStrips][kValues], const gemm::Problem& p, const Gate& gate,
                                const Strips& at, Port& port) {
  static_assert(2 * kValues <= 64 * Port::kBuffers);
  if (at.col >= p.n) return;
  Packed<T, 8> rounded[kStrips][kValues / 8];
  each_index<kStrips * kValues / 8>([&](int i) {
    const int s = i / (kValues / 8), piece = i % (kValues / 8);
    rounded[s][piece] = pack<T>(Vec<float, 8>::from([&](int j) { return accumulators[s][8 * piece + j]; }));
  });
  each_strip(rounded, at, at.matrix, [&](int64_t row) FASTOPS_INLINE {
    __syncwarp();
    each_index<kValues / 8>([&](int i) { Port::put(port.buffers[i / 4], rounded[0][i].words, i % 4 * 16); });
    __syncwarp();
    const StagedStrip<T, 2 * kValues> strip{gate, port.buffers, row, at.matrix, at.col};
    gate.pass == GatePass::forward ? strip.forward() : strip.backward();
  });
}

}  // namespace fastops::moe
