// Ampere's instructions: cp.async, ldmatrix and mma.sync. Shared memory is named by 32-bit addresses.
#pragma once

#include "common/device.cuh"

namespace fastops::ptx {

// Kernels test this with `if constexpr`, so that they compile to nothing for older GPUs.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
constexpr bool kHasSm80 = true;
#else
constexpr bool kHasSm80 = false;
#endif

FASTOPS_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Fills 16 bytes of shared memory with `bytes` bytes from `source`, then zeros.
FASTOPS_DEVICE void copy_async(uint32_t destination, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source), "r"(bytes) : "memory");
}

FASTOPS_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's groups of copies are unfinished.
template <int kPending>
FASTOPS_DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

FASTOPS_DEVICE uint32_t load_shared(uint32_t address) {
  uint32_t word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

// Loads four 8x8 matrices of 16-bit elements. Lane 8i + r gives the address of row r of matrix i.
template <bool kTransposed>
FASTOPS_DEVICE void load_matrices(uint32_t (&m)[4], uint32_t row_address) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(row_address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(row_address)
                 : "memory");
  }
}

// The tensor cores would truncate.
FASTOPS_DEVICE uint32_t round_to_tf32(uint32_t bits) {
#if __CUDA_ARCH__ >= 900  // One instruction, where the other form takes three.
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#endif
  return bits;
}

// d[16x8] += a[16 x 32 bytes] * b[32 bytes x 8]. T = float means TF32.
template <typename T>
FASTOPS_DEVICE void mma(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define FASTOPS_MMA(shape, type)                                             \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, f16>) FASTOPS_MMA("m16n8k16", "f16");
  if constexpr (std::is_same_v<T, bf16>) FASTOPS_MMA("m16n8k16", "bf16");
  if constexpr (std::is_same_v<T, float>) FASTOPS_MMA("m16n8k8", "tf32");
#undef FASTOPS_MMA
}

}  // namespace fastops::ptx
