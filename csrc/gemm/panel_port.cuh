// How a warp's staging panels get from and to global memory.
#pragma once

#include "common/ptx/sm90.cuh"
#include "common/shared_tile.cuh"
#include "gemm/gemm.h"

namespace fastops::gemm {

// 16 rows of 128 bytes. Columns count 16-bit units, so a float takes two.
using StagingPanel = SharedTile<f16, 16, 64>;

// A strip's place in the inputs and outputs.
struct StripWindow {
  int64_t matrix, row, col;
  int units;  // in an element. The rest counts in them.
  int64_t offset, stride;
  int rows, cols;  // that exist
};

// Writes the transpose of a panel of half elements, of which so many rows and columns exist. Rows go in fours.
FASTOPS_DEVICE void drain_transposed(const StagingPanel& panel, f16* destination, int64_t stride, int rows, int cols) {
  // ldmatrix gives a lane two rows of each block. The rows are dealt to two blocks so that it gets four adjacent ones,
  // and four lanes then fill a sector.
  const int lane = threadIdx.x % kWarpSize, source_row = lane % 8 / 2 * 4 + lane / 8 % 2 * 2 + lane % 2;
  const int first_row = lane % 4 * 4;
  destination += lane / 4 * stride + first_row;
  FASTOPS_UNROLL
  for (int c = 0; c < 64; c += 16) {
    uint32_t pairs[4];
    ptx::load_matrices<true>(pairs, ptx::shared_address(panel.at(source_row, c + lane / 16 * 8)));
    FASTOPS_UNROLL
    for (int half = 0; half < 2; ++half, destination += 8 * stride) {
      const uint64_t four = uint64_t{pairs[2 * half + 1]} << 32 | pairs[2 * half];
      if (first_row < rows && c + 8 * half + lane / 4 < cols) *reinterpret_cast<uint64_t*>(destination) = four;
    }
  }
}

// By cp.async and plain stores.
template <int kPanels>
struct CopyPort {
  static constexpr int kBuffers = kPanels;
  StagingPanel* buffers;
  bool aligned;
  int next_set = 0;

  // Those of the warp beside this one.
  FASTOPS_DEVICE StagingPanel* neighbors_buffers() const {
    return threadIdx.x / kWarpSize % 2 ? buffers - kBuffers : buffers + kBuffers;
  }

  // With kAligned, the plan has made sure of whole, aligned vectors.
  template <bool kAligned>
  FASTOPS_DEVICE void fetch(StagingPanel& panel, const void* matrix, const StripWindow& w, int col) const {
    const f16* source = static_cast<const f16*>(matrix) + w.offset + col;
    if (kAligned || aligned) return panel.fill_async<kWarpSize>(source, w.stride, w.rows, w.cols - col);
    each_element(w, col, [&](int r, int c) { *panel.at(r, c) = source[r * w.stride + c]; });
  }

  // Four registers of a thread's accumulators, rounded: 16 columns from `col` on.
  static FASTOPS_DEVICE void put(StagingPanel& panel, const uint32_t (&pairs)[4], int col) {
    FASTOPS_UNROLL
    for (int i = 0; i < 4; ++i) *reinterpret_cast<uint32_t*>(panel.at_accumulator(col / 2 + 2 * i)) = pairs[i];
  }

  static FASTOPS_DEVICE void publish() { __syncwarp(); }

  // The first kOutputs outputs, from a panel each. Only a single one may be unaligned.
  template <int kOutputs, bool kAligned, bool kFullWidth>
  FASTOPS_DEVICE void flush(const StagingPanel* panels, const Epilogue& e, const StripWindow& w, int col) const {
    if (!kAligned && (!aligned || (w.cols - col < 64 && w.cols % 8 != 0))) return flush_elements(*panels, e, w, col);
    FASTOPS_UNROLL
    for (int i = 0; i < kOutputs; ++i)
      panels[i].drain<kWarpSize>(static_cast<f16*>(e.outputs[i]) + w.offset + col, w.stride, w.rows, w.cols - col);
  }

  static FASTOPS_DEVICE void commit() {}

  // Returns once all but the last kPending sets of panels may be written again.
  template <int kPending>
  static FASTOPS_DEVICE void reclaim() {
    __syncwarp();
  }

 protected:
  static FASTOPS_DEVICE void flush_elements(const StagingPanel& panel, const Epilogue& e, const StripWindow& w,
                                            int col) {
    f16* destination = static_cast<f16*>(e.outputs[0]) + w.offset + col;
    each_element(w, col, [&](int r, int c) { destination[r * w.stride + c] = *panel.at(r, c); });
  }

  template <typename Visit>
  static FASTOPS_DEVICE void each_element(const StripWindow& w, int col, Visit&& visit) {
#pragma unroll 1
    for (int c = threadIdx.x % kWarpSize; c < smaller(w.cols - col, 64); c += kWarpSize) {
#pragma unroll 4
      for (int r = 0; r < 16; ++r) {
        if (r < w.rows) visit(r, c);
      }
    }
  }
};

// By stmatrix and TMA. A running wgmma leaves little of shared memory's bandwidth, and these need the least.
template <int kPanels>
struct TmaPort : CopyPort<kPanels> {
  const TensorMap* maps;

  static FASTOPS_DEVICE void put(StagingPanel& panel, const uint32_t (&pairs)[4], int col) {
    ptx::store_matrices(panel.address_of_a(0, col), pairs);
  }

  static FASTOPS_DEVICE void publish() {
    ptx::publish_shared_writes();
    __syncwarp();
  }

  // TMA clips a box at the matrix's edge, but not at the edge of a gated tile, whose last panel is half full.
  template <int kOutputs, bool kAligned, bool kFullWidth>
  FASTOPS_DEVICE void flush(const StagingPanel* panels, const Epilogue& e, const StripWindow& w, int col) const {
    if (!kFullWidth) return CopyPort<kPanels>::template flush<kOutputs, kAligned, false>(panels, e, w, col);
    if (!kAligned && !this->aligned) return this->flush_elements(*panels, e, w, col);
    const Coordinates at{int(w.col + col / w.units), int(w.row), int(w.matrix), 0};
    if (!kAligned && e.accumulates) return ptx::tma_add_once(maps[0], at, panels);
    FASTOPS_UNROLL
    for (int i = 0; i < kOutputs; ++i) ptx::tma_store_once(maps[i], at, panels + i);
  }

  static FASTOPS_DEVICE void commit() { ptx::commit_stores(); }

  template <int kPending>
  static FASTOPS_DEVICE void reclaim() {
    ptx::await_store_reads<kPending>();
    __syncwarp();
  }
};

}  // namespace fastops::gemm
