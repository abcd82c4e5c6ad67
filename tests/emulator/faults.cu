// Kernels that are right only if `synchronised`. Each export returns whether its kernel gave the right answer.
#include "common/ptx/sm90.cuh"

using namespace fastops;

static bool succeeds(void (*kernel)(bool, int*), bool synchronised) {
  int result = 0;
  try {
    launch(kernel, Gpu{.shared_bytes = 1024}, {.blocks = 1, .threads = 64, .shared_bytes = 16}, synchronised, &result);
  } catch (const std::runtime_error&) {
    return false;
  }
  return result == 7;
}

#define FAULTY_KERNEL(name)                                                      \
  __global__ void name##_kernel(bool synchronised, int* result);                 \
  extern "C" __attribute__((visibility("default"))) int name(int synchronised) { \
    return succeeds(name##_kernel, synchronised);                                \
  }                                                                              \
  __global__ void name##_kernel(bool synchronised, int* result)

FAULTY_KERNEL(read_across_warps) {
  if (threadIdx.x == 63) *dynamic_shared<int>() = 7;
  if (synchronised) __syncthreads();
  if (threadIdx.x == 0) *result = *dynamic_shared<int>();
}

FAULTY_KERNEL(read_async_copy) {
  alignas(16) static const int source[4] = {7};
  if (threadIdx.x > 0) return;
  ptx::copy_async(0, source, 16);
  ptx::commit_copies();
  if (synchronised) ptx::await_copies<0>();
  *result = *dynamic_shared<int>();
}

FAULTY_KERNEL(wait_for_arrival) {
  auto& barrier = *dynamic_shared<ptx::Mbarrier>();
  if (threadIdx.x == 0) barrier.init(1);
  __syncthreads();
  if (threadIdx.x == 63 && synchronised) barrier.arrive();
  barrier.wait(0);
  *result = 7;
}
