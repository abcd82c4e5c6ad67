#pragma once

#include <cstring>

#include "common/ptx/scalar.cuh"

namespace fastops::ptx {

constexpr bool kHasSm80 = true;

// Only dynamic shared memory has addresses.
inline uint32_t shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - emulator::current->block->shared;
}

inline void copy_async(uint32_t destination, const void* source, int bytes) {
  if (reinterpret_cast<uintptr_t>(source) % 16 && bytes > 0) emulator::fail("misaligned cp.async");
  char* place = emulator::shared_pointer(destination, 16);
  std::memset(place, 0xff, 16);  // The old contents are gone at once; the new ones come at the wait.
  emulator::current->queues->copies.add([=] {
    std::memset(place, 0, 16);
    std::memcpy(place, source, bytes);
  });
}

inline void commit_copies() { emulator::current->queues->copies.commit(); }

template <int kPending>
void await_copies() {
  emulator::current->queues->copies.await(kPending);
}

inline uint32_t load_shared(uint32_t address) {
  return *reinterpret_cast<uint32_t*>(emulator::shared_pointer(address, 4));
}

template <bool kTransposed>
void load_matrices(uint32_t (&m)[4], uint32_t row_address) {
  struct Operands {
    uint32_t* result;
    const uint16_t* row;
  } mine{m, reinterpret_cast<uint16_t*>(emulator::shared_pointer(row_address, 16))};
  emulator::collective(mine, [](Operands** lanes) {
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 4; ++i) {
        const auto element = [&](int col) -> uint32_t {
          return kTransposed ? lanes[8 * i + col]->row[lane / 4] : lanes[8 * i + lane / 4]->row[col];
        };
        lanes[lane]->result[i] = element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
      }
    }
  });
}

inline uint32_t round_to_tf32(uint32_t bits) {
  return isfinite(__uint_as_float(bits)) ? (bits + 0x1000) & ~0x1fffu : bits;
}

template <typename T>
void mma(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  struct Operands {
    float* d;
    uint32_t a[4], b[2];
  } mine{d, {a[0], a[1], a[2], a[3]}, {b0, b1}};
  emulator::collective(mine, [](Operands** lanes) {
    constexpr int kPerWord = 4 / sizeof(T), kDepth = 8 * kPerWord;
    const auto element = [](uint32_t word, int i) {
      if constexpr (is_half<T>) {
        return widen(T{static_cast<uint16_t>(word >> 16 * i)});
      } else {
        return __uint_as_float(word & ~0x1fffu);
      }
    };
    float left[16][kDepth], right[8][kDepth];
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < kPerWord; ++i) {
        const int k = lane % 4 * kPerWord + i;
        for (int r = 0; r < 4; ++r) left[lane / 4 + r % 2 * 8][k + r / 2 * kDepth / 2] = element(lanes[lane]->a[r], i);
        for (int r = 0; r < 2; ++r) right[lane / 4][k + r * kDepth / 2] = element(lanes[lane]->b[r], i);
      }
    }
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 4; ++i) {
        float dot = 0;
        for (int k = 0; k < kDepth; ++k) dot += left[lane / 4 + i / 2 * 8][k] * right[lane % 4 * 2 + i % 2][k];
        lanes[lane]->d[i] += dot;
      }
    }
  });
}

}  // namespace fastops::ptx
