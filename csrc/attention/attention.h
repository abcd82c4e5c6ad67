// out = dropout(softmax(cap(scale * Q K^T) + bias + mask)) V, without ever storing the scores.
#pragma once

#include <numbers>

#include "attention/sequences.h"
#include "common/dtype.h"
#include "common/gpu.h"

namespace fastops::attention {

constexpr int kMaxHeadSize = 256;
constexpr int kChunkSize = 64 * 64;

// [batch, length, heads, size], with the last dimension contiguous.
struct Heads {
  void* data;
  int64_t batch_stride, row_stride, head_stride;
  int size;

  template <typename T>
  constexpr T* at(int64_t batch, int64_t row, int64_t head) const {
    return static_cast<T*>(data) + batch * batch_stride + row * row_stride + head * head_stride;
  }
};

// [batch, heads, queries, keys], with a stride of zero where it is broadcast.
struct Dense {
  void* data;
  int element_bytes;  // 1 for booleans; otherwise it has the inputs' dtype, or their accumulator's
  int64_t strides[4];

  constexpr int64_t offset(int batch, int head, int query, int key) const {
    return batch * strides[0] + head * strides[1] + query * strides[2] + key * strides[3];
  }
};

template <typename A>
struct Factors {
  A scale, scale_log2;    // The second includes log2(e), for exp2.
  A cap, scale_over_cap;  // A cap of 0 is none.
  A keep;                 // what dropout multiplies the survivors by

  static Factors of(double scale, double cap, double dropout) {
    return {A(scale), A(scale * std::numbers::log2e), A(cap), A(cap > 0 ? scale / cap : 0),
            A(dropout < 1 ? 1 / (1 - dropout) : 0)};
  }
};

struct Params {
  DType dtype;
  Heads q, k, v, out;
  void* lse;  // [batch, heads, queries]: the log-sum-exp of each row of scores
  int heads, kv_heads, group;
  Sequences sequences;
  Factors<double> exact;
  Factors<float> factors;
  Dense bias;
  const int64_t* seed;  // null without dropout
  uint32_t drop_below;  // out of 2^16
  uint32_t* next_item;  // workspace: the counter from which persistent blocks draw their tiles

  constexpr int head_size() const { return larger(q.size, v.size); }
  // Whether scores need more than a positive scale. Such calls get kernels of their own, and the rest pay nothing.
  constexpr bool is_modified() const { return factors.cap > 0 || bias.data || seed || !(factors.scale > 0); }
  constexpr int64_t lse_offset(const Sequence& s, int head) const {
    return (int64_t{s.batch} * heads + head) * sequences.queries + s.first_query;
  }
};

// A gradient that is not wanted is null.
struct BackwardParams : Params {
  Heads grad_out, grad_q, grad_k, grad_v;
  const void* grad_lse;
  Dense grad_bias;  // in the accumulator's dtype, and zero at first

  // Workspaces, by padded query.
  void *row_lse, *row_delta;
  float* grad_q_sums;  // null if dQ has a kernel of its own: chunks of 64 queries by 64 columns
  uint32_t* flags;     // for each chunk, zero until something is stored in it; without them, the sums are zeroed
  bool deterministic;

  constexpr int64_t padded_offset(const Sequence& s, int head) const {
    return (int64_t{s.batch} * heads + head) * sequences.padded_queries() + s.first_padded_query;
  }
};

// What the caller gives for the arrays of Sequences.
struct SequenceInputs {
  Buffer query_starts, key_starts, key_lengths;
  const bool* key_mask;
  int64_t key_mask_strides[2];
};

// Checks and converts them, and zeroes p.next_item.
void prepare(const Gpu& gpu, const Params& p, const SequenceInputs& inputs);

void clear(const Gpu& gpu, void* data, int64_t bytes);

// The head size of the sm90 kernel that serves a call, and of the sums of dQ.
constexpr int sm90_head_size(const Params& p) { return larger(next_power_of_two(p.head_size()), 64); }

void forward_simt(const Gpu& gpu, const Params& p);
void forward_sm80(const Gpu& gpu, const Params& p);
void forward_sm90(const Gpu& gpu, const Params& p);
void backward_simt(const Gpu& gpu, const BackwardParams& p);
void backward_sm80(const Gpu& gpu, const BackwardParams& p);
void backward_sm90(const Gpu& gpu, const BackwardParams& p);

// Fills the workspaces that the tensor-core backward kernels start from.
void prepare_backward(const Gpu& gpu, const BackwardParams& p);
void finish_query_gradient(const Gpu& gpu, const BackwardParams& p);

// Forward for a few queries: the keys are split among blocks, and `partials` has room for each one's out and lse.
int decoding_splits(const Gpu& gpu, const Params& p);
void decode(const Gpu& gpu, const Params& p, int splits, float* partials);

// Writes `rows` new keys and values to each sequence's cache from its length on, and adds them to the length.
struct CacheParams {
  Heads cache[2], fresh[2];
  int32_t* lengths;
  int64_t batch;
  int rows, capacity, heads;
};
void append_to_cache(const Gpu& gpu, DType dtype, const CacheParams& p);

}  // namespace fastops::attention
