// The part of planning that setting up a product needs. It is inline, since other families do that without plan.cpp.
#pragma once

#include "common/environment.h"
#include "gemm/gemm.h"

namespace fastops::gemm {

constexpr double kLaunchClocks = 3000;

inline const char* plan_setting() {
  thread_local EnvironmentVariable setting("FASTOPS_GEMM_PLAN");
  return setting.get();
}

// wgmma takes TF32 only with k contiguous. This says whether it saves more than copying the transposed operands costs;
// otherwise the sm80 kernel reads them in place.
inline bool suits_tf32_wgmma(const Gpu& gpu, const Problem& p) {
  // In clocks of one multiprocessor, from the rates of the sm80 kernel, of wgmma and of memory.
  constexpr double kSavedPerProduct = 1.0 / 470 - 1.0 / 880, kPerCopiedElement = 0.65;
  if (p.row_sums) return false;  // TMA rounds what it loads, and a bias gradient is exact.
  if (*plan_setting()) return true;
  const auto copy = [&](const Operand& operand, int64_t outer) {
    const auto batch = [&](int dim) { return operand.batch_strides[dim] ? p.batch[dim] : 1; };
    const double elements = double(outer) * p.k * batch(0) * batch(1);
    return operand.transposed ? kLaunchClocks * gpu.multiprocessors + elements * kPerCopiedElement : 0;
  };
  return copy(p.a, p.m) + copy(p.b, p.n) < double(p.matrices()) * p.m * p.n * p.k * kSavedPerProduct;
}

}  // namespace fastops::gemm
