// LayerNorm (centered) and RMSNorm (not centered), over contiguous rows.
#pragma once

#include "common/dtype.h"
#include "common/gpu.h"

namespace fastops {

// Llama rounds the normalised values before it applies the weight. Gemma multiplies by 1 + weight.
enum class Casting { torch, llama, gemma };

struct NormParams {
  Buffer x, residual;  // Without a residual, its dtype is that of x.
  Buffer weight, bias;
  Buffer y;
  Buffer summed;     // x + residual, in the wider of their dtypes
  Buffer mean_rstd;  // [rows, 2]: the mean and the reciprocal deviation
  int64_t rows, cols;
  double eps;
  bool centered;
  Casting casting;
};

void norm_forward(const Gpu& gpu, const NormParams& p);

struct NormBackwardParams {
  Buffer grad_y;
  Buffer h, grad_summed;  // h is what was normalised: `summed`, or x
  Buffer mean_rstd, weight, bias;
  Buffer y;  // Optional: forward's result again, for a caller that has not kept it. Only this needs the bias.
  Buffer grad_h, grad_h_copy;  // the same values in two dtypes, for an x and a residual that differ
  Buffer grad_weight, grad_bias;
  Buffer partial_weight, partial_bias;  // [norm_partial_rows(), cols] each; adjacent if both are wanted
  int64_t rows, cols;
  bool centered;
  Casting casting;
};

int64_t norm_partial_rows(const Gpu& gpu, const NormBackwardParams& p);
void norm_backward(const Gpu& gpu, const NormBackwardParams& p);

}  // namespace fastops
