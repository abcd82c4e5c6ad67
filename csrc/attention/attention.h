// out = softmax(scale * Q K^T + mask) V, without ever storing the scores.
#pragma once

#include "attention/mask.h"
#include "common/dtype.h"
#include "common/gpu.h"

namespace fastops::attention {

constexpr int kMaxHeadSize = 256;

// [batch, length, heads, head size], with the last dimension contiguous.
struct Heads {
  void* data;
  int64_t batch_stride, row_stride, head_stride;

  template <typename T>
  constexpr T* at(int64_t batch, int64_t row, int64_t head) const {
    return static_cast<T*>(data) + batch * batch_stride + row * row_stride + head * head_stride;
  }
};

struct Params {
  DType dtype;
  Heads q, k, v, out;
  void* lse;  // [batch, heads, queries]: the log-sum-exp of each row of scores
  int64_t batch;
  int heads, kv_heads, head_size;
  Mask mask;
  double scale;
  float scale_log2;  // scale * log2(e), for exp2

  constexpr int group() const { return heads / kv_heads; }
};

// The query kernel runs first, and leaves the key kernel two numbers for each query. Without grad_q that is all it
// does.
struct BackwardParams : Params {
  Heads grad_out, grad_q, grad_k, grad_v;
  void* row_terms;  // workspace: [batch, heads, padded_queries(), 2]

  constexpr int64_t padded_queries() const { return round_up(mask.queries, 128); }
};

// The sm80 path needs every row to be 16-byte aligned.
inline Path path_for(const Gpu& gpu, DType dtype, int head_size, double scale) {
  const bool fits = size_of(dtype) == 2 && head_size % 8 == 0 && head_size <= 128 && scale > 0;
  return smaller(best_path(gpu), fits ? Path::sm80 : Path::simt);
}

void forward_simt(const Gpu& gpu, const Params& p);
void forward_sm80(const Gpu& gpu, const Params& p);
void backward_simt(const Gpu& gpu, const BackwardParams& p);
void backward_sm80(const Gpu& gpu, const BackwardParams& p);

}  // namespace fastops::attention
