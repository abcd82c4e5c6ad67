// Which probabilities dropout keeps: a pure function of the seed and the place, the same on every path.
#pragma once

#include "attention/attention.h"
#include "common/philox.cuh"

namespace fastops::attention {

// One draw has 16 bits for each of the eight scores that a thread holds in a block of 16 by 16.
struct Dropout {
  uint64_t seed, stream;
  uint32_t drop_below;

  FASTOPS_DEVICE Dropout(const Params& p, const Sequence& sequence, int head)
      : seed(*p.seed), stream(uint64_t(sequence.index) << 32 | head), drop_below(p.drop_below) {}

  FASTOPS_DEVICE Vec<uint32_t, 4> draw(unsigned query, unsigned key) const {
    return philox(seed, uint64_t{query & ~8u} << 32 | (key & ~9u), stream);
  }

  // The place is within the block.
  FASTOPS_DEVICE bool keeps(const Vec<uint32_t, 4>& words, bool lower_half, bool right_half, bool odd_key) const {
    const uint32_t word = lower_half ? (right_half ? words[3] : words[2]) : (right_half ? words[1] : words[0]);
    return (odd_key ? word >> 16 : word & 0xffff) >= drop_below;
  }

  FASTOPS_DEVICE bool keeps(int query, int key) const { return keeps(draw(query, key), query & 8, key & 8, key & 1); }
};

}  // namespace fastops::attention
