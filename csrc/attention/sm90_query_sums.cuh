// How the tiles of keys share the float32 sums of dQ on Hopper.
//
// The first tile to reach a chunk stores it, so nothing need be zeroed. The others wait for that store, and then add in
// any order. If deterministic, they come in the order of their keys. That is the order in which they are drawn, so the
// earliest unfinished tile never waits. A call without flags has zeroed the sums, and every tile adds.
#pragma once

#include "attention/attention.h"
#include "common/ptx/sm90.cuh"

namespace fastops::attention {

// One thread's view, for one tile.
class ChunkWriter {
 public:
  FASTOPS_DEVICE ChunkWriter(const BackwardParams& p, const Tile& tile, int keys, bool has_queries) : p_(p) {
    if (!p.deterministic || !has_queries) return;
    int previous = tile.first - keys;
    while (previous >= 0 && !tile.mask.keeps_any(previous, keys)) previous -= keys;
    if (previous >= 0) previous_query_end_ = tile.mask.query_end(previous, keys);
    previous_end_ = previous + keys, passed_ = tile.first + keys;
  }

  // Waits for the consumers to fill the chunk, and for its turn. Returns whether this tile is the first.
  FASTOPS_DEVICE bool await_turn(int64_t chunk, int query, ptx::Mbarrier& full, int parity) const {
    const bool follows = query < previous_query_end_;
    if (follows) ptx::await_flag(p_.flags + chunk, previous_end_);
    full.wait(parity);
    if (!p_.flags) return false;
    if (p_.deterministic) return !follows;
    // Only a finished chunk is claimed, so whoever waits for it waits for nothing but the store.
    const uint32_t state = ptx::claim_flag(p_.flags + chunk, kClaimed);
    if (state == kClaimed) ptx::await_flag(p_.flags + chunk, kStored);
    return state == 0;
  }

  // Returns once `values` may be overwritten.
  FASTOPS_DEVICE void write(int64_t chunk, const float (&values)[kChunkSize], bool is_first) const {
    float* sums = p_.grad_q_sums + chunk * kChunkSize;
    is_first ? ptx::bulk_store(sums, values, sizeof(values)) : ptx::bulk_add(sums, values, sizeof(values));
    ptx::commit_stores();
    ptx::await_store_reads<0>();
  }

  FASTOPS_DEVICE void pass_turn(int64_t chunk, bool is_first) const {
    if (!is_first && !p_.deterministic) return;
    ptx::await_stores();
    ptx::set_flag(p_.flags + chunk, passed_);
  }

 private:
  // What a flag holds. If deterministic, it is instead the end of the last tile that has written.
  static constexpr uint32_t kClaimed = 1, kStored = 2;

  const BackwardParams& p_;
  int previous_end_ = 0, previous_query_end_ = 0;
  uint32_t passed_ = kStored;
};

}  // namespace fastops::attention
