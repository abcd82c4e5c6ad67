// Each warp computes its own 16 rows, and only when it waits for them.
#pragma once

#include <array>

#include "common/ptx/sm90.cuh"

namespace fastops::ptx {

template <typename Action>
void once_per_warp(Action&& action) {
  int nothing;
  emulator::collective(nothing, [&](int**) { action(emulator::current->warp->wgmmas); });
}

inline void wgmma_begin() {}

inline void wgmma_commit() {
  once_per_warp([](emulator::AsyncQueue& queue) { queue.commit(); });
}

template <int kPending>
void wgmma_await() {
  once_per_warp([](emulator::AsyncQueue& queue) { queue.await(kPending); });
}

template <typename Register, int N>
void pin(Register (&)[N]) {}

template <typename T, bool kTransposed>
float described_element(uint64_t descriptor, int outer, int k) {
  const auto field = [&](int bit) -> uint32_t { return (descriptor >> bit & 0x3fff) << 4; };
  const uint32_t start = field(0), leading = field(16), stride = field(32);
  const uint32_t offset = kTransposed ? outer / 64 * leading + outer % 64 * 2 + k / 8 * stride + k % 8 * 128
                                      : outer / 8 * stride + outer % 8 * 128 + k * sizeof(T);
  const char* place = emulator::current->block->shared + swizzled(start + offset);
  if constexpr (is_half<T>) return widen(*reinterpret_cast<const T*>(place));
  return __uint_as_float(*reinterpret_cast<const uint32_t*>(place) & ~0x1fffu);  // TF32 is truncated.
}

struct LaneRegisters {
  float* d;
  uint32_t a[4];  // by value: ptxas keeps these registers alive until the wait
};

// left(lanes, m, k) gives an element of this warp's rows of A.
template <typename T, int N, bool kTransposeB, typename Left>
void queue_product(LaneRegisters mine, uint64_t b, bool accumulate, Left left) {
  if (b >> 62 != 1) emulator::fail("only the 128-byte swizzle is emulated");
  emulator::collective(mine, [&](LaneRegisters** of_lane) {
    std::array<LaneRegisters, 32> lanes;
    for (int lane = 0; lane < 32; ++lane) lanes[lane] = *of_lane[lane];
    emulator::current->warp->wgmmas.add([=] {
      float product[16][N] = {}, right[N];
      for (int k = 0; k < int(32 / sizeof(T)); ++k) {
        for (int n = 0; n < N; ++n) right[n] = described_element<T, kTransposeB>(b, n, k);
        for (int m = 0; m < 16; ++m) {
          const float factor = left(lanes, m, k);
          for (int n = 0; n < N; ++n) product[m][n] += factor * right[n];
        }
      }
      for (int lane = 0; lane < 32; ++lane) {
        for (int i = 0; i < N / 2; ++i) {
          float& result = lanes[lane].d[i];
          result = (accumulate ? result : 0) + product[lane / 4 + i / 2 % 2 * 8][i / 4 * 8 + lane % 4 * 2 + i % 2];
        }
      }
    });
  });
}

template <typename T, int N, bool kTransposeA, bool kTransposeB>
void wgmma(float (&d)[N / 2], uint64_t a, uint64_t b, bool accumulate) {
  const int first_row = threadIdx.x / 32 % 4 * 16;
  queue_product<T, N, kTransposeB>({d}, b, accumulate, [=](const auto&, int m, int k) {
    return described_element<T, kTransposeA>(a, first_row + m, k);
  });
}

template <typename T, int N, bool kTransposeB>
void wgmma_from_registers(float (&d)[N / 2], const uint32_t* a, uint64_t b) {
  queue_product<T, N, kTransposeB>({d, {a[0], a[1], a[2], a[3]}}, b, true, [](const auto& lanes, int m, int k) {
    if constexpr (is_half<T>) {
      return widen(T{static_cast<uint16_t>(lanes[m % 8 * 4 + k % 8 / 2].a[k / 8 * 2 + m / 8] >> k % 2 * 16)});
    } else {
      return __uint_as_float(lanes[m % 8 * 4 + k % 4].a[k / 4 * 2 + m / 8] & ~0x1fffu);
    }
  });
}

}  // namespace fastops::ptx
