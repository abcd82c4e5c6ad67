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
  DType dtype;      // of the first
  uint32_t id = 0;  // chooses its random bits
};

template <int kArrays>
int64_t count_chunks(const std::vector<Bundle<kArrays>>& bundles) {
  int64_t chunks = 0;
  for (const auto& bundle : bundles) chunks += ceil_div(bundle.size, kChunkElements);
  return chunks;
}

// All but the first two may be null. The step count is one float. With a master weight, which is float32, so is the
// state; otherwise everything has the parameter's dtype. The exceptions are 8-bit state and Muon's gradient.
constexpr int kStates = 3;
enum StepArray { kParameter, kGradient, kMaster, kStepCount, kFirstState, kStepArrays = kFirstState + kStates };

//                  constants                      state
enum class Rule {
  sgd,      // momentum, dampening, nesterov   momentum buffer
  adam,     // beta1, beta2, eps               mean, square, largest square (AMSGrad)
  rmsprop,  // alpha, eps, momentum            square, momentum buffer, mean (centered)
  muon,     // scale                            none; its gradient is the orthogonalised direction, in float16
};

// Elements of 8-bit state that share a scale. See quantized.cuh.
constexpr int kStateBlock = 16;
constexpr int64_t quantized_bytes(int64_t size) { return ceil_div(size, kStateBlock) * (kStateBlock + 1); }

struct GradientScaling {
  const float *grad_scale, *found_inf;  // from GradScaler, optional
  Buffer grad_norm;                     // optional: clips the unscaled gradients, whose norm this is
  double max_grad_norm;
};

struct StepSettings {
  Rule rule;
  double constants[3];
  double lr;
  Buffer lr_tensor;  // replaces lr, so that a graph can be replayed on a schedule
  double weight_decay;
  bool decoupled, maximize, has_masters;
  // Both of these need step counts.
  bool rounds_stochastically;  // for bfloat16 without masters
  int quantized_states;        // 0, or all of Adam's
  GradientScaling scaling;
};

// Either every bundle has a step count or none has.
void optimizer_step(const Gpu& gpu, const std::vector<Bundle<kStepArrays>>& bundles, const StepSettings& settings);

enum MomentumArray { kMomentumGradient, kMomentumBuffer, kDirection, kMomentumArrays };

struct MomentumSettings {
  double momentum;
  bool nesterov, has_wide_buffers;  // in float32, for half-precision gradients
  GradientScaling scaling;
};

// For bundles of one size and dtype. Directions are bfloat16, and `squares` gets the squared norm of each. `partial`
// has a place for each chunk.
void muon_momentum(const Gpu& gpu, const std::vector<Bundle<kMomentumArrays>>& bundles,
                   const MomentumSettings& settings, float* partial, float* squares);

// out = directions * scale / max(norm, eps), padded with zeros.
struct Normalization {
  const bf16* directions;  // [matrices][rows][cols]
  const float* squares;
  f16* out;  // [matrices][padded_rows][padded_cols], of which the last is a multiple of 8
  int64_t matrices, rows, cols, padded_rows, padded_cols;
  float eps, scale;
};

void muon_normalize(const Gpu& gpu, const Normalization& p);

// The p-norm of all the elements, over `divisor` if there is one. `partial` has a place for each chunk.
void total_norm(const Gpu& gpu, const std::vector<Bundle<1>>& bundles, double p, const float* divisor, double* partial,
                Buffer norm);

// Multiplies by min(1, max_norm / (norm + 1e-6)).
void clip(const Gpu& gpu, const std::vector<Bundle<1>>& bundles, Buffer norm, double max_norm);

}  // namespace fastops
