// Cross-entropy on z = cap(scale * (x * weight^T + bias)), one block of the logits at a time.
//
// grad_logits are the derivatives of each token's loss by its logits, after the scale and before the cap.
#pragma once

#include "common/upstream.h"
#include "gemm/gemm.h"

namespace fastops::linear_loss {

// All that is needed to turn any block of a token's logits into grad_logits. Off the target,
//   grad_logits[c] = (per_power * exp(z[c] - reference) - smoothing / vocabulary * class_weight[c]) * cap'[c]
template <typename A>
struct alignas(16) Summary {
  A reference, per_power, grad_target;
  A counts;  // 1, or 0 for an ignored token
};

// What linear_log_probs gives of a token. All are zero for an ignored one.
template <typename A>
struct Statistics {
  A log_prob, entropy, log_sum_squares, mean_logit, is_top1;
  A log_total;  // log(sum(exp(z - reference))), for the entropy's gradient
};

struct Options {
  int64_t ignore_index;
  double smoothing, softcap, z_loss;  // Zero switches each off.
  double scale = 1;                   // only with statistics
};

// Some tokens, by the classes from `first_class` on.
struct Block {
  int64_t tokens, first_class, classes, vocabulary;
  Buffer target;        // [tokens]
  Buffer class_weight;  // [vocabulary], optional
  Options options;
  Upstream upstream;
  Buffer summaries;              // [tokens]
  Buffer grad_logits;            // [tokens, classes], times the upstream gradient; optional
  int64_t stride, kept_classes;  // of grad_logits, which may lack the last classes if there are losses
  // With losses, the block spans the vocabulary and the summaries are written. Without, they are read.
  Buffer losses;      // [tokens]
  Buffer row_scales;  // [tokens], with both losses and grad_logits: the factor that each row still lacks
  Buffer statistics;  // [tokens], optional; written and read like the summaries
  Upstream entropy_upstream{.constant = 0};  // adds the entropy's gradient to grad_logits, when statistics are read
};

// For any dtype and option. grad_logits may overwrite the logits.
void from_stored_logits(const Gpu& gpu, const Block& block, Buffer logits, int64_t stride);

// For bfloat16 on Hopper, without smoothing. The logits, which are the result of `product`, never reach memory.
// `scratch` has tokens * fused_scratch_size() floats if the block has losses.
void from_fused_product(const Gpu& gpu, const Block& block, const gemm::Problem& product, float* scratch);
int64_t fused_scratch_size(int64_t classes, bool has_statistics);

// out[row, :] = x[row, :] * row_scales[row] * upstream[row]. Both matrices are contiguous.
void scale_rows(const Gpu& gpu, Buffer out, Buffer x, int64_t rows, int64_t cols, Buffer row_scales,
                const Upstream& upstream);

}  // namespace fastops::linear_loss
