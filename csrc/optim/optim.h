#pragma once

#include <array>
#include <vector>

#include "common/dtype.h"
#include "common/gpu.h"
#include "common/integer.h"

namespace fastops {

// A block's share of a tensor.
constexpr int kChunkElements = 8192;

// Arrays of one length and dtype that are updated together, such as a parameter, its gradient and its moments.
template <int kArrays>
struct Bundle {
  void* arrays[kArrays];
  int64_t size;
  DType dtype;
};

template <int kArrays>
int64_t count_chunks(const std::vector<Bundle<kArrays>>& bundles) {
  int64_t chunks = 0;
  for (const auto& bundle : bundles) chunks += ceil_div(bundle.size, kChunkElements);
  return chunks;
}

enum AdamArray { kParameter, kGradient, kMean, kSquare, kMaxSquare, kStep, kAdamArrays };

struct AdamSettings {
  double lr;
  Buffer lr_tensor;  // float32 or float64; replaces lr, so that a graph can be replayed on a schedule
  double beta1, beta2, eps, weight_decay;
  bool decoupled, maximize;
  const float *grad_scale, *found_inf;  // from GradScaler, optional
};

// arrays[kStep] is one float, and arrays[kMaxSquare] is null without AMSGrad.
void adam(const Gpu& gpu, const std::vector<Bundle<kAdamArrays>>& bundles, const AdamSettings& settings);

// The p-norm of all the elements. `partial` has a place for each chunk.
void total_norm(const Gpu& gpu, const std::vector<Bundle<1>>& bundles, double p, double* partial, Buffer norm);

// Multiplies by min(1, max_norm / (norm + 1e-6)).
void clip(const Gpu& gpu, const std::vector<Bundle<1>>& bundles, Buffer norm, double max_norm);

}  // namespace fastops
