// Stochastic rounding. Its random bits are a function of the tensor, the step and the element, and of nothing else, so
// ranks agree, each replay of a graph draws anew, and a checkpoint needs no generator.
#pragma once

#include "common/memory.cuh"
#include "common/philox.cuh"
#include "common/ptx/quantize.cuh"

namespace fastops {

// 16 random bits for each of N elements. A parameter and its moments share them, which leaves each unbiased.
template <int N>
struct Noise {
  Vec<uint32_t, N> shifted;  // left by 8, where 8-bit codes need them

  // `first` is the first element's place in the tensor, and a multiple of N.
  static FASTOPS_DEVICE Noise draw(uint32_t tensor, uint32_t step, uint64_t first) {
    Vec<uint32_t, 4> words = philox(0, first / 8, uint64_t{step} << 32 | tensor);
    if (N <= 4 && first & 4) words[0] = words[2], words[1] = words[3];
    if (N <= 2 && first & 2) words[0] = words[1];
    return {
        Vec<uint32_t, N>::from([&](int i) { return ptx::permute_bytes(words[i / 2], 0, i % 2 ? 0x4324 : 0x4104); })};
  }
};

// Away from zero with a probability that is the fraction cut off.
template <int N>
FASTOPS_DEVICE Packed<bf16, N> round_stochastically(const Vec<float, N>& values, const Noise<N>& noise) {
  const auto bits = [&](int i) {
    const uint32_t exact = __float_as_uint(values[i]);
    return values[i] == values[i] ? exact + (noise.shifted[i] >> 8) : exact;  // A NaN would carry into its sign.
  };
  Packed<bf16, N> packed;
  each_index<N / 2>([&](int i) { packed.words[i] = ptx::permute_bytes(bits(2 * i), bits(2 * i + 1), 0x7632); });
  return packed;
}

}  // namespace fastops
