// The CUDA language, as far as the kernels use it.
#pragma once

#include <math.h>

#include <bit>
#include <cassert>
#include <utility>

#include "emulator.h"

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))

#define threadIdx (emulator::current->index)
#define blockIdx (emulator::current->block->index)
#define blockDim (emulator::block_size)
#define gridDim (emulator::grid_size)

inline void __syncthreads() { emulator::sync(emulator::current->block->rendezvous); }
inline void __syncwarp() { emulator::sync(emulator::current->warp->rendezvous); }
[[noreturn]] inline void __trap() { emulator::fail("trap"); }

inline bool __syncthreads_or(bool vote) {
  static bool any;
  any |= vote;
  __syncthreads();
  const bool result = any;
  __syncthreads();
  any = false;
  __syncthreads();
  return result;
}

template <typename T>
T __shfl_sync(unsigned, T value, int source) {
  struct Operands {
    T value, result;
    int source;
  } mine{value, {}, source % 32};
  emulator::collective(mine, [](Operands** lanes) {
    for (int lane = 0; lane < 32; ++lane) lanes[lane]->result = lanes[lanes[lane]->source]->value;
  });
  return mine.result;
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, emulator::current->lane ^ distance);
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  unsigned mine = vote;
  emulator::collective(mine, [](unsigned** lanes) {
    unsigned votes = 0;
    for (int lane = 0; lane < 32; ++lane) votes |= *lanes[lane] << lane;
    for (int lane = 0; lane < 32; ++lane) *lanes[lane] = votes;
  });
  return mine;
}

inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) != 0; }

template <typename T>
T atomicAdd(T* address, T value) {
  return std::exchange(*address, *address + value);
}

inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __clz(unsigned bits) { return std::countl_zero(bits); }
inline int __popc(unsigned bits) { return std::popcount(bits); }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
#define __log2f log2f
inline float rsqrt(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
