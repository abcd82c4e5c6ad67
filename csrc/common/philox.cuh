// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011): 128 random bits as a pure function of a key and a counter.
//
// With the element's position as the counter, a backward pass redraws what the forward pass drew, and stores no mask.
#pragma once

#include "common/vec.cuh"

namespace fastops {

// The counter is counter_high * 2^64 + counter_low.
FASTOPS_DEVICE Vec<uint32_t, 4> philox(uint64_t key, uint64_t counter_low, uint64_t counter_high = 0) {
  constexpr uint64_t kMultipliers[] = {0xD2511F53, 0xCD9E8D57};
  constexpr uint32_t kKeySteps[] = {0x9E3779B9, 0xBB67AE85};
  const auto low = [](uint64_t value) { return static_cast<uint32_t>(value); };
  const auto high = [](uint64_t value) { return static_cast<uint32_t>(value >> 32); };

  Vec<uint32_t, 4> words{low(counter_low), high(counter_low), low(counter_high), high(counter_high)};
  FASTOPS_UNROLL
  for (uint32_t round = 0; round < 10; ++round) {
    const uint64_t first = kMultipliers[0] * words[0], second = kMultipliers[1] * words[2];
    words = {high(second) ^ words[1] ^ (low(key) + round * kKeySteps[0]), low(second),
             high(first) ^ words[3] ^ (high(key) + round * kKeySteps[1]), low(first)};
  }
  return words;
}

}  // namespace fastops
