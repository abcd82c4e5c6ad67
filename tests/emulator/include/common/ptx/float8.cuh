#pragma once

#include <algorithm>

#include "common/ptx/wgmma.cuh"

namespace fastops::ptx {

constexpr bool kHasFloat8 = true;

inline float from_e4m3(uint8_t byte) {
  static const auto table = [] {
    std::array<float, 256> values;
    for (int bits = 0; bits < 256; ++bits) {
      const int exponent = bits >> 3 & 15, mantissa = bits & 7;
      const float size = exponent ? ldexpf(8 + mantissa, exponent - 10) : ldexpf(mantissa, -9);
      values[bits] = bits % 128 == 127 ? NAN : bits >> 7 ? -size : size;
    }
    return values;
  }();
  return table[byte];
}

inline uint32_t to_e4m3(float value) {
  if (value != value) return 0x7f;
  const float size = std::min(fabsf(value), 448.f);
  const int exponent = size < 0x1p-6f ? -6 : ilogbf(size);
  return (signbit(value) ? 0x80 : 0) | (8 * (exponent + 6) + int(nearbyintf(ldexpf(size, 3 - exponent))));
}

inline uint32_t narrow_to_e4m3(float a, float b, float c, float d) {
  return to_e4m3(a) | to_e4m3(b) << 8 | to_e4m3(c) << 16 | to_e4m3(d) << 24;
}

inline int lane_afresh() { return emulator::current->lane; }

inline uint32_t max_of_halves(uint32_t a, uint32_t b) {
  return std::max(a & 0xffff, b & 0xffff) | std::max(a >> 16, b >> 16) << 16;
}

inline uint32_t max_of_warp(uint32_t value) {
  emulator::collective(value, [](uint32_t** lanes) {
    uint32_t largest = 0;
    for (int lane = 0; lane < 32; ++lane) largest = std::max(largest, *lanes[lane]);
    for (int lane = 0; lane < 32; ++lane) *lanes[lane] = largest;
  });
  return value;
}

inline void atomic_max(uint32_t* place, uint32_t value) { *place = std::max(*place, value); }

// The tensor cores truncate a sum of FP8 products to 14 bits.
inline float short_sum(float sum) { return sum != sum ? sum : __uint_as_float(__float_as_uint(sum) & ~0x3ffu); }

inline void mma_e4m3(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  struct Operands {
    float* d;
    uint32_t a[4], b[2];
  } mine{d, {a[0], a[1], a[2], a[3]}, {b0, b1}};
  emulator::collective(mine, [](Operands** lanes) {
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 4; ++i) {
        float dot = 0;
        for (int k = 0; k < 32; ++k) {
          const uint32_t left = lanes[lane / 4 * 4 + k / 4 % 4]->a[k / 16 * 2 + i / 2];
          const uint32_t right = lanes[(lane % 4 * 2 + i % 2) * 4 + k / 4 % 4]->b[k / 16];
          dot += from_e4m3(left >> k % 4 * 8) * from_e4m3(right >> k % 4 * 8);
        }
        lanes[lane]->d[i] = short_sum(lanes[lane]->d[i] + dot);
      }
    }
  });
}

template <int N>
void wgmma_e4m3(float (&d)[N / 2], uint64_t a, uint64_t b, bool accumulate) {
  const int first_row = threadIdx.x / 32 % 4 * 16;
  const auto element = [](uint64_t descriptor, int outer, int k) {
    const uint32_t start = (descriptor & 0x3fff) << 4, stride = (descriptor >> 32 & 0x3fff) << 4;
    return from_e4m3(emulator::current->block->shared[swizzled(start + outer / 8 * stride + outer % 8 * 128 + k)]);
  };
  float* mine = d;
  emulator::collective(mine, [&](float*** of_lane) {
    std::array<float*, 32> lanes;
    for (int lane = 0; lane < 32; ++lane) lanes[lane] = *of_lane[lane];
    emulator::current->warp->wgmmas.add([=] {
      float left[16][32], right[32];
      for (int i = 0; i < 16 * 32; ++i) left[i / 32][i % 32] = element(a, first_row + i / 32, i % 32);
      for (int n = 0; n < N; ++n) {
        for (int k = 0; k < 32; ++k) right[k] = element(b, n, k);
        for (int m = 0; m < 16; ++m) {
          float& result = lanes[m % 8 * 4 + n % 8 / 2][n / 8 * 4 + m / 8 * 2 + n % 2];
          float dot = 0;
          for (int k = 0; k < 32; ++k) dot += left[m][k] * right[k];
          result = short_sum((accumulate ? result : 0) + dot);
        }
      }
    });
  });
}

}  // namespace fastops::ptx
