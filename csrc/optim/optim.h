#pragma once

#include <vector>

#include "common/dtype.h"
#include "common/gpu.h"
#include "common/integer.h"

namespace fastops {

// A block's share of a tensor.
constexpr int kChunkElements = 8192;

// Arrays of one length that are updated together, such as a parameter, its gradient and its moments.
template <int kArrays>
struct Bundle {
  void* arrays[kArrays];
  int64_t size;
  DType dtype;  // of the first
};

template <int kArrays>
int64_t count_chunks(const std::vector<Bundle<kArrays>>& bundles) {
  int64_t chunks = 0;
  for (const auto& bundle : bundles) chunks += ceil_div(bundle.size, kChunkElements);
  return chunks;
}

// All but the first two may be null. The step count is one float. With a master weight, which is float32, so is the
// state; otherwise everything has the parameter's dtype.
constexpr int kStates = 3;
enum StepArray { kParameter, kGradient, kMaster, kStepCount, kFirstState, kStepArrays = kFirstState + kStates };

//                  constants                      state
enum class Rule {
  sgd,      // momentum, dampening, nesterov   momentum buffer
  adam,     // beta1, beta2, eps               mean, square, largest square (AMSGrad)
  rmsprop,  // alpha, eps, momentum            square, momentum buffer, mean (centered)
};

struct StepSettings {
  Rule rule;
  double constants[3];
  double lr;
  Buffer lr_tensor;  // replaces lr, so that a graph can be replayed on a schedule
  double weight_decay;
  bool decoupled, maximize, has_masters;
  const float *grad_scale, *found_inf;  // from GradScaler, optional
  Buffer grad_norm;                     // optional: clips the unscaled gradients, whose norm this is
  double max_grad_norm;
};

// Either every bundle has a step count or none has.
void optimizer_step(const Gpu& gpu, const std::vector<Bundle<kStepArrays>>& bundles, const StepSettings& settings);

// The p-norm of all the elements, over `divisor` if there is one. `partial` has a place for each chunk.
void total_norm(const Gpu& gpu, const std::vector<Bundle<1>>& bundles, double p, const float* divisor, double* partial,
                Buffer norm);

// Multiplies by min(1, max_norm / (norm + 1e-6)).
void clip(const Gpu& gpu, const std::vector<Bundle<1>>& bundles, Buffer norm, double max_norm);

}  // namespace fastops
