// The divergence between a student's distribution p and a teacher's q, from logits that plain products have stored.
//
// beta = 0 gives KL(q, p), and beta = 1 gives KL(p, q). Between them it is beta KL(q, m) + (1 - beta) KL(p, m), with
// m = beta q + (1 - beta) p.
#pragma once

#include "common/gpu.h"
#include "common/upstream.h"

namespace fastops::linear_loss {

struct Rows {
  Buffer values;
  int64_t stride;
};

// z = cap(scale * logits), which are in the accumulator's dtype.
struct Logits {
  Rows rows;
  double scale, softcap;
};

struct DivergenceParams {
  Logits student, teacher;
  int64_t tokens, classes;
  double beta;
  Buffer results;    // [tokens, 2], optional: the divergence, and the student's entropy
  Rows grad_logits;  // optional: the derivatives by the student's stored logits, times the upstream gradient
  Upstream upstream;
};

void divergence(const Gpu& gpu, const DivergenceParams& p);

}  // namespace fastops::linear_loss
