// 8-bit state: floats with 3 bits of mantissa, times a power of two that a block of 16 shares.
//
// The first moment has a sign and 4 bits of exponent. A second moment has no sign and 5, which its root halves, so both
// span the same gradients. A code is the float32 with those bits at the low end of its exponent, subnormals included,
// so code 0 is exactly zero and a change of scale rounds nothing. Rounding is stochastic, because beta2 moves a moment
// by far less than one code.
#pragma once

#include "common/ptx/quantize.cuh"
#include "optim/rounding.cuh"
#include "optim/table.cuh"

namespace fastops {

// A thread's N codes. The lanes beside it hold the rest of their block.
template <int N>
struct Codes {
  using Word = std::conditional_t<N == 8, uint64_t, std::conditional_t<N == 4, uint32_t, uint16_t>>;
  static constexpr uint32_t kSign = 0x80000000u, kLeastCode = 1 << 20;

  Word word = 0;
  uint32_t exponent = 0;  // of the scale, which is too large for one float

  template <typename A>
  FASTOPS_DEVICE Vec<A, N> decode(bool is_signed) const {
    const float first = power_of_two(exponent / 2), second = power_of_two(exponent - exponent / 2);
    return Vec<A, N>::from([&](int i) {
      const uint32_t top = ptx::permute_bytes(word >> i / 4 * 32, 0, i % 4 << 12 | 0x444);
      return __uint_as_float(is_signed ? int(top) >> 4 & (kSign | 0x7f * kLeastCode) : top >> 4) * first * second;
    });
  }

  // The whole warp must call it. A NaN gets any code: its parameter is NaN by now.
  template <typename A>
  static FASTOPS_DEVICE Codes encode(const Vec<A, N>& values, const Noise<N>& noise, bool is_signed) {
    float largest = 0;
    each_index<N>([&](int i) { largest = fmax(largest, fabs(float(values[i]))); });
    FASTOPS_UNROLL
    for (int distance = 1; distance < kStateBlock / N; distance *= 2)
      largest = fmax(largest, __shfl_xor_sync(kAllLanes, largest, distance));
    // It must still fit if it is rounded up.
    const int exponent = larger(int((__float_as_uint(largest) + kLeastCode - 1) >> 23) - (is_signed ? 15 : 31), 0);
    const float first = power_of_two(-(exponent / 2)), second = power_of_two(exponent / 2 - exponent);

    uint32_t tops[8] = {};  // each with its code in the highest byte
    each_index<N>([&](int i) {
      const float value = values[i];
      uint32_t bits = __float_as_uint(value * first * second);
      // A second moment never underflows to zero, which would leave the first to be divided by eps.
      if (!is_signed) bits = larger(bits, smaller(__float_as_uint(value), kLeastCode));
      tops[i] = (bits * 16 + noise.shifted[i]) | (is_signed ? bits & kSign : 0);
    });
    const auto four = [&](int i) {
      return ptx::permute_bytes(ptx::permute_bytes(tops[i], tops[i + 1], 0x73),
                                ptx::permute_bytes(tops[i + 2], tops[i + 3], 0x73), 0x5410);
    };
    return {Word(uint64_t{four(4)} << 32 | four(0)), uint32_t(exponent)};
  }

 private:
  static FASTOPS_DEVICE float power_of_two(int exponent) { return __uint_as_float((exponent + 127) << 23); }
};

// A chunk's part of one moment. The tensor holds the codes in whole blocks, and then each block's exponent.
template <int N>
struct QuantizedChunk {
  uint8_t *codes, *exponents;
  unsigned end;

  FASTOPS_DEVICE QuantizedChunk(const Chunk<N, kStepArrays>& chunk, int array)
      : codes(static_cast<uint8_t*>(chunk.bundle->arrays[array]) + chunk.start),
        exponents(static_cast<uint8_t*>(chunk.bundle->arrays[array]) +
                  round_up(uint64_t(chunk.bundle->size), kStateBlock) + uint64_t(chunk.start) / kStateBlock),
        end(round_up(unsigned(chunk.size), kStateBlock)) {}

  FASTOPS_DEVICE Codes<N> load(unsigned at) const {
    if (at >= end) return {};
    return {*reinterpret_cast<const Codes<N>::Word*>(codes + at), exponents[at / kStateBlock]};
  }

  FASTOPS_DEVICE void store(unsigned at, const Codes<N>& values) const {
    if (at >= end) return;
    *reinterpret_cast<Codes<N>::Word*>(codes + at) = values.word;
    if (at % kStateBlock == 0) exponents[at / kStateBlock] = values.exponent;
  }
};

}  // namespace fastops
