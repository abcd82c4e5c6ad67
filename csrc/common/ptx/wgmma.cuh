// Hopper's warpgroup matrix multiply. B is in shared memory, and A there or in registers.
#pragma once

#include "common/ptx/sm90.cuh"

namespace fastops::ptx {

// Orders earlier register accesses before the wgmmas that follow.
FASTOPS_DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

FASTOPS_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
FASTOPS_DEVICE void wgmma_await() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of accumulators across an await, which names no registers.
template <int N>
FASTOPS_DEVICE void pin(float (&accumulators)[N]) {
  FASTOPS_UNROLL
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(accumulators[i])::"memory");
}

template <int N>
FASTOPS_DEVICE void pin(uint32_t (&operands)[N]) {
  FASTOPS_UNROLL
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(operands[i])::"memory");
}

// clang-format off
#define FASTOPS_D8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                      "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define FASTOPS_D32(i) FASTOPS_D8(i), FASTOPS_D8(i + 8), FASTOPS_D8(i + 16), FASTOPS_D8(i + 24)
#define FASTOPS_OPERANDS_64 FASTOPS_D32(0)
#define FASTOPS_OPERANDS_80 FASTOPS_OPERANDS_64, FASTOPS_D8(32)
#define FASTOPS_OPERANDS_128 FASTOPS_OPERANDS_64, FASTOPS_D32(32)
#define FASTOPS_OPERANDS_192 FASTOPS_OPERANDS_128, FASTOPS_D32(64)
#define FASTOPS_OPERANDS_256 FASTOPS_OPERANDS_192, FASTOPS_D32(96)
#define FASTOPS_NAMES_64 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FASTOPS_NAMES_80 FASTOPS_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define FASTOPS_NAMES_128 FASTOPS_NAMES_64 ", " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FASTOPS_NAMES_192 FASTOPS_NAMES_128 ", " \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define FASTOPS_NAMES_256 FASTOPS_NAMES_192 ", " \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define FASTOPS_WGMMA_OF(depth, type, n, operands, flag, transposes, ...)                     \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " flag ", 0;"                                  \
               "wgmma.mma_async.sync.aligned.m64n" #n "k" #depth ".f32." type "." type        \
               " {" FASTOPS_NAMES_##n "}, " operands ", p, 1, 1" transposes "; }"             \
               : FASTOPS_OPERANDS_##n                                                         \
               : __VA_ARGS__)
#define FASTOPS_WGMMA(n, operands, flag, transposes, ...)                                     \
  if constexpr (N == n && std::is_same_v<T, f16>)                                             \
    FASTOPS_WGMMA_OF(16, "f16", n, operands, flag, ", " transposes, __VA_ARGS__);             \
  if constexpr (N == n && std::is_same_v<T, bf16>)                                            \
    FASTOPS_WGMMA_OF(16, "bf16", n, operands, flag, ", " transposes, __VA_ARGS__);            \
  if constexpr (N == n && std::is_same_v<T, float>)                                           \
    FASTOPS_WGMMA_OF(8, "tf32", n, operands, flag, "", __VA_ARGS__)

// d[64xN] = a[64 x 32 bytes] * b[32 bytes x N] + (accumulate ? d : 0). T = float means TF32. A transposed operand has m
// or n contiguous, not k.
template <typename T, int N, bool kTransposeA, bool kTransposeB>
FASTOPS_DEVICE void wgmma(float (&d)[N / 2], uint64_t a, uint64_t b, bool accumulate) {
  static_assert(N == 80 || (N % 64 == 0 && N <= 256));
  static_assert(is_half<T> || !(kTransposeA || kTransposeB), "wgmma transposes only 16-bit types");
#define FASTOPS_INPUTS "l"(a), "l"(b), "r"(int{accumulate}), "n"(int{kTransposeA}), "n"(int{kTransposeB})
  FASTOPS_WGMMA(64, "%32, %33", "%34", "%35, %36", FASTOPS_INPUTS);
  FASTOPS_WGMMA(80, "%40, %41", "%42", "%43, %44", FASTOPS_INPUTS);
  FASTOPS_WGMMA(128, "%64, %65", "%66", "%67, %68", FASTOPS_INPUTS);
  FASTOPS_WGMMA(192, "%96, %97", "%98", "%99, %100", FASTOPS_INPUTS);
  FASTOPS_WGMMA(256, "%128, %129", "%130", "%131, %132", FASTOPS_INPUTS);
#undef FASTOPS_INPUTS
}

// d += a * b, with `a` in four registers as for mma.sync. They must not change until the await.
template <typename T, int N, bool kTransposeB>
FASTOPS_DEVICE void wgmma_from_registers(float (&d)[N / 2], const uint32_t* a, uint64_t b) {
  static_assert((is_half<T> || !kTransposeB) && (N == 64 || N == 128 || N == 256));
#define FASTOPS_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kTransposeB})
  FASTOPS_WGMMA(64, "{%32, %33, %34, %35}, %36", "1", "%37", FASTOPS_INPUTS);
  FASTOPS_WGMMA(128, "{%64, %65, %66, %67}, %68", "1", "%69", FASTOPS_INPUTS);
  FASTOPS_WGMMA(256, "{%128, %129, %130, %131}, %132", "1", "%133", FASTOPS_INPUTS);
#undef FASTOPS_INPUTS
}
// clang-format on

}  // namespace fastops::ptx
