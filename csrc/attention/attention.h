// out = dropout(softmax(cap(scale * Q K^T) + bias + mask)) V, without ever storing the scores.
#pragma once

#include <numbers>

#include "attention/sequences.h"
#include "attention/tiled_bias.h"
#include "common/dtype.h"
#include "common/gpu.h"

namespace fastops::attention {

constexpr int kMaxHeadSize = 512;
// The longest rows that the tensor-core kernels take. Warps share those that are wide, in slices.
constexpr int kMaxRowBytes = 1024, kSliceBytes = 256;
constexpr bool is_wide(int row_bytes) { return row_bytes > kMaxRowBytes / 2; }
constexpr int kChunkSize = 64 * 64;

// A float whose products may be rounded to TF32.
struct Tf32 {
  float value;
};

template <typename T>
using Stored = std::conditional_t<is_half<T>, T, float>;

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
  bool allow_tf32;
  Heads q, k, v, out;
  void* lse;  // [batch, heads, queries]: the log-sum-exp of each row of scores
  int heads, kv_heads, group;
  Sequences sequences;
  Factors<double> exact;
  Factors<float> factors;
  Dense bias;
  TiledBias tiled_bias;  // on the sm90 path
  Buffer sinks;          // for each head, a logit that joins every row and has no value
  const int64_t* seed;   // null without dropout
  uint32_t drop_below;   // out of 2^16
  uint32_t* next_item;   // workspace: the counter from which persistent blocks draw their tiles

  constexpr int head_size() const { return larger(q.size, v.size); }
  constexpr int row_bytes() const { return head_size() * size_of(dtype); }
  // Floats and wide heads have only the most general kernels, since their products outweigh all else.
  constexpr bool is_heavy() const { return dtype == DType::f32 || is_wide(row_bytes()); }
  // Very many sequences that would each leave most of a usual tile empty. The general sm80 kernels have the smallest.
  constexpr bool is_short() const {
    const Sequences& s = sequences;
    return larger(larger(s.queries, s.keys), head_size()) <= 64 && !s.packed && int64_t{s.batch} * heads >= 256;
  }
  // Whether the call takes the general kernels, as it must if scores need more than a positive scale. The rest pay
  // nothing for that.
  constexpr bool is_modified() const {
    return factors.cap > 0 || bias.data || seed || !(factors.scale > 0) || is_heavy() || is_short();
  }
  constexpr int64_t lse_offset(const Sequence& s, int head) const {
    return (int64_t{s.batch} * heads + head) * sequences.queries + s.first_query;
  }
};

// Calls visit(T{}) with the type in which the tensor cores take the operands.
template <typename Visit>
void with_operand_type(const Params& p, Visit&& visit) {
  if (p.dtype != DType::f32) return with_half_type(p.dtype, visit);
  p.allow_tf32 ? visit(Tf32{}) : visit(float{});
}

// A gradient that is not wanted is null.
struct BackwardParams : Params {
  Heads grad_out, grad_q, grad_k, grad_v;
  const void* grad_lse;
  Dense grad_bias;  // in the accumulator's dtype or in float64, and zero at first

  // Workspaces, by padded query.
  void *row_lse, *row_delta;
  void* split_lse;       // pairs, for the queries whose lse is too large to be one number
  float* row_shortfall;  // float32 only: the share that each probability lacks, because lse was rounded
  float* grad_q_sums;    // null if dQ has a kernel of its own: chunks of 64 queries by 64 columns
  uint32_t* flags;       // for each chunk, zero until something is stored in it; without them, the sums are zeroed
  bool deterministic;

  constexpr int64_t padded_offset(const Sequence& s, int head) const {
    return (int64_t{s.batch} * heads + head) * sequences.padded_queries() + s.first_padded_query;
  }
};

// Backward takes delta = sum(dO * O) from the output. Where one key has nearly all the weight, dO V^T - delta cancels,
// and leaves the output's error. Tensor cores truncate each sum, so that error grows with the keys, and here overtakes
// float16's rounding. Delta is then corrected by a pass over the scores.
constexpr bool drifts(DType dtype, int keys) { return dtype == DType::f16 && keys > 32768; }

// What the caller gives for the arrays of Sequences.
struct SequenceInputs {
  Buffer query_starts, key_starts, key_lengths;
  const bool* key_mask;
  int64_t key_mask_strides[2];
};

// Checks and converts them, and zeroes p.next_item.
void prepare(const Gpu& gpu, const Params& p, const SequenceInputs& inputs);

void clear(const Gpu& gpu, void* data, int64_t bytes);

// Kernels pad keys and values to one power of two, except that keys of 192 go with values of 128, as in MLA.
constexpr int value_size_for(int head_size) { return head_size == 192 ? 128 : head_size; }

constexpr bool has_narrow_values(const Params& p) { return p.q.size > 128 && p.q.size <= 192 && p.v.size <= 128; }

// The head size of the sm90 kernel that serves a call, and of the sums of dQ.
constexpr int sm90_head_size(const Params& p) {
  return has_narrow_values(p) ? 192 : larger(next_power_of_two(p.head_size()), 64);
}

void forward_simt(const Gpu& gpu, const Params& p);
void forward_sm80(const Gpu& gpu, const Params& p);
void forward_sm90(const Gpu& gpu, const Params& p);
void backward_simt(const Gpu& gpu, const BackwardParams& p);
void backward_sm80(const Gpu& gpu, const BackwardParams& p);
void backward_sm90(const Gpu& gpu, const BackwardParams& p);

void tile_bias(const Gpu& gpu, const Params& p, bool transposed);
void untile_bias_gradient(const Gpu& gpu, const BackwardParams& p);

// Fills the workspaces that the tensor-core backward kernels start from.
void prepare_backward(const Gpu& gpu, const BackwardParams& p);
void finish_query_gradient(const Gpu& gpu, const BackwardParams& p);

// Writes each query's part of the gradient of its head's sink, as [batch, queries, heads].
void sink_gradient_terms(const Gpu& gpu, const BackwardParams& p, void* terms);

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
