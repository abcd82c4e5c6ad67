// The epilogues of both tensor-core paths. A tile's rows end with its group, and the next row is another block's.
#pragma once

#include "common/reduce.cuh"
#include "gemm/warp_epilogue.cuh"
#include "moe/gate.cuh"
#include "moe/moe.h"

namespace fastops::moe {

using gemm::StagingPanel;
using gemm::Strips;

// Calls finish(row) for each of a warp's strips that starts before `end`. The loop stays rolled, so after each, the
// strips that wait in `queue` move up.
template <int kStrips, typename Value, int kQueued, int kValues, typename Finish>
FASTOPS_DEVICE void each_strip(Value (&queue)[kQueued][kValues], const Strips& at, int64_t end, Finish&& finish) {
#pragma unroll 1
  for (int s = 0; s < kStrips && at.row + s * at.row_step < end; ++s) {
    finish(at.row + s * at.row_step);
    each_index<(kQueued - 1) * kValues>(
        [&](int i) { queue[i / kValues][i % kValues] = queue[i / kValues + 1][i % kValues]; });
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
  each_strip<kStrips>(accumulators, at, p.m, finish);
}

// The gate's epilogues round the accumulators, which frees half their registers. Each strip then goes into the panels,
// and is read back by rows, so that short rolled loops serve either layout and any activation. Every lane takes each
// loop equally often, or ptxas would keep the mainloop's state out of the uniform registers.
template <typename T, int kCols>
struct StagedStrip {
  using Vector = GateVector<T, true>;
  static constexpr int kSize = Vector::kSize, kPanels = kCols / 64;

  const Gate& gate;
  const StagingPanel* panels;
  int first_row, end, first_col;
  unsigned lane;

  FASTOPS_DEVICE Packed<T, kSize> at(int row, int col) const {
    return load_aligned<kSize>(reinterpret_cast<const T*>(panels[col / 64].at(row, col % 64)));
  }

  // The strip holds preactivations: for halves, those of the gate and then those of up.
  FASTOPS_DEVICE void forward() const {
    constexpr int kWidth = kCols / 2, kVectors = kWidth / kSize;
    const int hidden_col = gate.layout == GateLayout::interleaved ? first_col / 2 : first_col;
#pragma unroll 1
    for (int pass = 0; pass < 16 * kVectors / kWarpSize; ++pass) {
      const unsigned i = pass * kWarpSize + lane;
      const int row = i / kVectors, col = i % kVectors * kSize;
      const Vector vector{gate, first_row + row, hidden_col + col};
      if (!exists(vector)) continue;
      const auto part = [&](int which) { return at(row, Vector::start_of(gate.layout, which, col, kWidth)); };
      const typename Vector::Pair preactivations{part(0), part(1)};
      if (gate.preactivations) vector.store_pair(gate.preactivations, preactivations);
      vector.forward(preactivations);
    }
  }

  // In backward eight lanes take a row, and this is what one of them loads for it.
  struct RowInputs {
    typename Vector::Pair preactivations[kPanels];
    float weight;
  };

  FASTOPS_DEVICE int lane_row() const { return lane / 8; }
  FASTOPS_DEVICE int lane_col(int panel) const { return 64 * panel + lane % 8 * kSize; }

  FASTOPS_DEVICE Vector vector_at(int row, int panel) const {
    return {gate, first_row + row, first_col + lane_col(panel)};
  }
  FASTOPS_DEVICE bool exists(const Vector& vector) const { return vector.row < end && vector.col < gate.width; }

  FASTOPS_DEVICE RowInputs load_row(int row) const {
    RowInputs inputs = {};
    each_index<kPanels>([&](int panel) {
      if (exists(vector_at(row, panel))) inputs.preactivations[panel] = vector_at(row, panel).load_preactivations();
    });
    if (first_row + row < end) inputs.weight = gate.weights.as<float>()[first_row + row];
    return inputs;
  }

  // The strip holds the hidden values' gradient. Rows are loaded a pass ahead, into `coming`, or the waits for memory
  // would outlast the mainloop that hides this. The next strip starts so many rows further down.
  FASTOPS_DEVICE void backward(RowInputs& coming, int to_next_strip) const {
#pragma unroll 1
    for (int pass = 0; pass < 4; ++pass) {
      const int row = 4 * pass + lane_row();
      RowInputs inputs = coming;
      coming = load_row(pass < 3 ? row + 4 : to_next_strip + lane_row());
      float dot = 0;
#pragma unroll 1
      for (int panel = 0; panel < kPanels; ++panel) {
        if (const Vector vector = vector_at(row, panel); exists(vector))
          dot += vector.backward(inputs.preactivations[0], at(row, lane_col(panel)).unpack(), inputs.weight);
        each_index<kPanels - 1>([&](int i) { inputs.preactivations[i] = inputs.preactivations[i + 1]; });
      }
      dot = reduce_lanes<Sum>(dot, 8);
      if (gate.dots && first_row + row < end && lane_col(0) == 0)
        *gate.dots.at<float>(first_row + row, unsigned(first_col) / kCols) = dot;
    }
  }
};

template <typename T, typename Port, int kStrips, int kValues>
FASTOPS_DEVICE void gate_strips(float (&accumulators)[kStrips][kValues], const gemm::Problem& p, const Gate& gate,
                                const Strips& at, Port& port) {
  static_assert(2 * kValues <= 64 * Port::kBuffers);
  if (at.col >= p.n) return;
  constexpr int kPieces = kValues / 8;
  const auto rounded = [&](int s, int piece) {
    return pack<T>(Vec<float, 8>::from([&](int j) { return accumulators[s][8 * piece + j]; }));
  };
  const auto stage = [&](auto piece_at) FASTOPS_INLINE {
    __syncwarp();
    each_index<kPieces>([&](int i) { Port::put(port.buffers[i / 4], piece_at(i).words, i % 4 * 16); });
    __syncwarp();
  };
  stage([&](int i) { return rounded(0, i); });
  Packed<T, 8> later[kStrips - 1][kPieces];
  each_index<(kStrips - 1) * kPieces>(
      [&](int i) { later[i / kPieces][i % kPieces] = rounded(1 + i / kPieces, i % kPieces); });

  using Strip = StagedStrip<T, 2 * kValues>;
  // The shuffle has all that follows from the lane worked out here, rather than kept in registers through the mainloop.
  const unsigned lane = __shfl_sync(kAllLanes, threadIdx.x % kWarpSize, threadIdx.x);
  const auto strip_at = [&](int row) { return Strip{gate, port.buffers, row, int(at.matrix), int(at.col), lane}; };
  const bool is_forward = gate.pass == GatePass::forward;
  typename Strip::RowInputs coming = {};
  if (!is_forward) coming = strip_at(at.row).load_row(lane / 8);
  each_strip<kStrips>(later, at, at.matrix, [&](int64_t row) FASTOPS_INLINE {
    is_forward ? strip_at(row).forward() : strip_at(row).backward(coming, at.row_step);
    if (row + at.row_step < smaller(at.matrix, at.row + kStrips * at.row_step))
      stage([&](int i) { return later[0][i]; });
  });
}

}  // namespace fastops::moe
