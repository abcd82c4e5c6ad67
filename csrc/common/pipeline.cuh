// Hopper's vocabulary: swizzled panels as wgmma reads them, and the ring of stages that TMA fills.
#pragma once

#include "common/ptx/wgmma.cuh"

namespace fastops {

constexpr int kWarpgroupSize = 128;

// A panel is rows of 64 half elements, or of 32 floats. The 16-byte chunk c of row r lies at chunk c ^ (r % 8).
constexpr int kPanelCols = 64;
constexpr int kPanelRowBytes = 128;
constexpr int kSquarePanelBytes = 64 * kPanelRowBytes;

// Names a wgmma operand.
//   k contiguous:       a panel has a row for each m or n, and the next panel continues k
//   m or n contiguous:  a panel has a row for each k, and the next panel continues m or n
template <bool kTransposed, int kPanelBytes = kSquarePanelBytes>
struct PanelDescriptor {
  uint32_t low;

  FASTOPS_DEVICE explicit PanelDescriptor(const void* panel)
      : low((ptx::shared_address(panel) & 0x3ffff) >> 4 | (kTransposed ? kPanelBytes >> 4 : 1) << 16) {}

  // The `step`-th slice of 32 bytes in k, of the `block`-th 64 in m or n.
  FASTOPS_DEVICE uint64_t at(int step, int block = 0) const {
    constexpr uint64_t kHigh = uint64_t{1} << 62 | uint64_t{8 * kPanelRowBytes >> 4} << 32;  // swizzle; 8-row pitch
    const int offset = kTransposed ? step * 16 * kPanelRowBytes + block * kPanelBytes
                                   : step % 4 * 32 + step / 4 * kPanelBytes + block * kSquarePanelBytes;
    return kHigh | (low + (offset >> 4));
  }
};

// A place in a ring of stages. The parity flips on each lap.
template <int kStages>
struct RingCursor {
  int stage = 0, parity = 0;

  FASTOPS_DEVICE void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }

  FASTOPS_DEVICE int previous_stage() const { return (stage == 0 ? kStages : stage) - 1; }

  FASTOPS_DEVICE void skip(unsigned count) {
    count += stage;
    parity ^= count / kStages & 1;
    stage = count % kStages;
  }
};

// One producer fills stages by TMA, and consumer warps hand them back. With multicast, a stage is free only when the
// consumers of every block in the cluster have released it.
template <int kStages>
struct Ring {
  using Cursor = RingCursor<kStages>;
  ptx::Mbarrier full[kStages], empty[kStages];

  // Beside the thread that issues TMA, so many may fill a part of each stage by cp.async.
  FASTOPS_DEVICE void init(int arrivals, int copying_threads = 0) {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(1 + copying_threads);
      empty[stage].init(arrivals);
    }
  }

  FASTOPS_DEVICE void await_free(Cursor at) { empty[at.stage].wait(at.parity ^ 1); }

  // Returns the barrier to which a free stage's loads must report. Consumers also see what was written before this.
  FASTOPS_DEVICE ptx::Mbarrier& expect(Cursor at, int bytes) {
    full[at.stage].arrive_expecting(bytes);
    return full[at.stage];
  }

  FASTOPS_DEVICE ptx::Mbarrier& acquire(Cursor at, int bytes) {
    await_free(at);
    return expect(at, bytes);
  }

  FASTOPS_DEVICE void await(Cursor at) { full[at.stage].wait(at.parity); }

  // Arrives once for the warp, in each block of the cluster.
  FASTOPS_DEVICE void release(int stage, int cluster) {
    const int lane = threadIdx.x % kWarpSize;
    if (lane < cluster) empty[stage].arrive_in_block(lane);
  }

  // Arrives once for each thread. That costs little more, and lets racecheck see what each has read.
  FASTOPS_DEVICE void release(int stage) { empty[stage].arrive(); }

  // Waits for every stage to be free. A block must outlive the releases that its cluster still sends it.
  FASTOPS_DEVICE void drain(Cursor at) {
    for (int i = 0; i < kStages; ++i, at.advance()) await_free(at);
  }
};

}  // namespace fastops
