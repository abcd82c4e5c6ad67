// From tensors to the kernels' parameters, and the choice among the kernels.
#pragma once

#include <cmath>
#include <utility>

#include "attention/heads_view.h"

namespace fastops::attention {

struct Options {
  const MaybeTensor &bias, &key_mask, &key_lengths, &query_starts, &key_starts, &seed;
  int64_t before, after;
  bool from_top, deterministic;
  double scale, softcap, dropout;
  const MaybeTensor& sinks;
  bool allow_tf32;
};

class Attention {
 public:
  Attention(Call& call, const HeadsView& q, const HeadsView& k, const HeadsView& v, const Options& options)
      : call(call) {
    const auto [batch, queries, heads, size] = q.sizes;
    const int64_t keys = k.sizes[1], kv_heads = k.sizes[2], value_size = v.sizes[3];
    call.require(kv_heads > 0 && heads % kv_heads == 0, "query heads in whole groups");
    call.require(smaller(size, value_size) > 0 && larger(size, value_size) <= kMaxHeadSize, "head sizes up to 512");
    call.require(larger(larger(batch, queries), keys) < kUnlimited, "a batch and lengths below 2^29");
    p.dtype = dtype_of(q.tensor), p.allow_tf32 = options.allow_tf32;
    p.heads = heads, p.kv_heads = kv_heads, p.group = heads / kv_heads;
    p.sequences.batch = batch, p.sequences.queries = queries, p.sequences.keys = keys;
    describe_sequences(options);
    describe_scores(options);

    const bool fits_tensor_cores = p.dtype != DType::f64 && size % vector_width() == 0 &&
                                   value_size % vector_width() == 0 &&
                                   larger(size, value_size) * size_of(p.dtype) <= kMaxRowBytes;
    p.q.size = size, p.v.size = value_size;
    // TMA cannot describe an empty tensor, and does not stop at a length, past which a cache may hold anything.
    const bool fits_sm90 = size_of(p.dtype) == 2 && !options.key_lengths && !q.is_empty() && !k.is_empty() &&
                           !p.is_short() && (!options.bias || tiles_like(p.bias));
    path = smaller(best_path(call.gpu()), !fits_tensor_cores ? Path::simt : fits_sm90 ? Path::sm90 : Path::sm80);

    out_shape = {batch, queries, heads, value_size};
    p.q = input(q, q.sizes);
    p.k = input(k, {batch, keys, kv_heads, size});
    p.v = input(v, {batch, keys, kv_heads, value_size});
  }

  // Copies a tensor whose rows the path cannot address.
  Heads input(const HeadsView& view, const HeadsShape& shape) {
    call.require(dtype_of(view.tensor) == p.dtype && view.sizes == shape, "matching shapes and one dtype");
    return (is_addressable(view) ? view : view.copy(call)).heads();
  }

  // The log-sum-exp of each query.
  Tensor forward(const HeadsView& out);

  // Fills the gradients that `p` has places for, and returns that of the bias.
  MaybeTensor backward(const HeadsView& grad_out, const MaybeTensor& grad_lse, const HeadsView& out, const Tensor& lse,
                       bool needs_bias, const Options& options);

  Call& call;
  BackwardParams p{};
  HeadsShape out_shape;

 private:
  static constexpr int64_t kSmallSums = 1 << 22;  // floats, which nobody misses
  static constexpr int64_t kMostFloatTerms = 32;

  void launch_backward(bool needs_bias, bool deterministic);

  Dense dense(const Tensor& tensor) const {
    const int64_t sizes[] = {p.sequences.batch, p.heads, p.sequences.queries, p.sequences.keys};
    const bool is_boolean = tensor.scalar_type() == ScalarType::Bool;
    call.require(tensor.dim() == 4 && !p.sequences.packed, "a 4-D bias, and no packing beside it");
    call.require(is_boolean || dtype_of(tensor) == p.dtype || dtype_of(tensor) == accumulator_of(p.dtype),
                 "a bias that is boolean, or has the dtype of q or of its accumulator");
    Dense result{data_of(call, tensor), is_boolean ? 1 : size_of(dtype_of(tensor))};
    for (int dim = 0; dim < 4; ++dim) {
      call.require(tensor.size(dim) == 1 || tensor.size(dim) == sizes[dim], "a bias that broadcasts");
      result.strides[dim] = tensor.size(dim) == 1 ? 0 : tensor.stride(dim);
    }
    return result;
  }

  template <typename T>
  T* workspace(int64_t count) {
    return call.workspace(count, sizeof(T) == 4 ? DType::i32 : DType::i64).template as<T>();
  }

  // Whether the sm90 kernels can take the bias, in tiles that are broadcast as `dense` is. They have no registers
  // left for a cap beside it.
  bool tiles_like(const Dense& dense) {
    return p.head_size() <= 128 && p.factors.cap == 0 && p.tiled_bias.lay_out(p.sequences, p.heads, dense.strides);
  }

  int vector_width() const { return 16 / size_of(p.dtype); }
  int64_t query_rows() const { return int64_t{p.sequences.batch} * p.heads * p.sequences.queries; }

  void describe_sequences(const Options& options) {
    Sequences& s = p.sequences;
    const auto limit = [](int64_t width) -> int { return width < 0 ? kUnlimited : smaller(width, kUnlimited); };
    s.before = limit(options.before), s.after = limit(options.after), s.from_top = options.from_top;
    if (options.query_starts) {
      const int64_t count = options.query_starts->numel();
      call.require(options.key_starts && !options.key_lengths && s.batch == 1,
                   "boundaries for both sides of one row, and no lengths");
      call.require(count > 0 && count < (kUnlimited - s.queries) / kQueryPadding,
                   "at least one boundary, and fewer than 4 million");
      s.packed = count;
      inputs.query_starts = call.indices(*options.query_starts, count);
      inputs.key_starts = call.indices(*options.key_starts, count);
      s.query_starts = workspace<int32_t>(2 * (count + 1)), s.key_starts = s.query_starts + count + 1;
    }
    if (options.key_lengths) {
      inputs.key_lengths = call.indices(*options.key_lengths, s.batch);
      s.key_lengths = workspace<int32_t>(s.batch);
    }
    if (const MaybeTensor& mask = options.key_mask) {
      call.require(mask->scalar_type() == ScalarType::Bool && shape_of(*mask) == Shape{s.batch, s.keys},
                   "a boolean [batch, keys] mask");
      inputs.key_mask = static_cast<const bool*>(data_of(call, *mask));
      inputs.key_mask_strides[0] = mask->stride(0), inputs.key_mask_strides[1] = mask->stride(1);
      s.kept = workspace<uint32_t>(int64_t{s.batch} * s.kept_words());
      s.kept_keys = reinterpret_cast<KeptKeys*>(workspace<int32_t>(s.batch * sizeof(KeptKeys) / 4));
    }
  }

  void describe_scores(const Options& options) {
    p.exact = Factors<double>::of(options.scale, options.softcap, options.dropout);
    p.factors = Factors<float>::of(options.scale, options.softcap, options.dropout);
    call.require(options.seed.has_value() == (options.dropout > 0), "a seed with dropout, and only then");
    p.seed = call.contiguous(options.seed, 1, DType::i64).as<int64_t>();
    p.drop_below = std::lround(options.dropout * 65536);
    if (options.bias) p.bias = dense(*options.bias);
    p.sinks = call.side_operand(options.sinks, p.heads, accumulator_of(p.dtype));
  }

  bool is_addressable(const HeadsView& view) const {
    if (path == Path::simt || view.is_empty()) return view.has_contiguous_rows();
    bool addressable = view.has_contiguous_rows() && reinterpret_cast<uintptr_t>(view.data) % 16 == 0;
    for (int dim = 0; dim < 3; ++dim) {
      const int64_t stride = view.strides[dim];
      addressable &= view.sizes[dim] == 1 || (stride % vector_width() == 0 && (stride > 0 || path != Path::sm90));
    }
    return addressable;
  }

  SequenceInputs inputs{};
  Path path;
};

// A tile of the other kernels would be nearly empty, and too few of them would read the keys.
inline bool suits_decoding(const Params& p) {
  const Sequences& s = p.sequences;
  return s.queries <= 16 && s.keys > 128 && !s.packed && !p.bias.data && !p.seed && !p.is_heavy();
}

inline Tensor Attention::forward(const HeadsView& out) {
  Tensor lse = call.empty({p.sequences.batch, p.heads, p.sequences.queries}, accumulator_of(p.dtype));
  if (query_rows() == 0) return lse;
  p.out = out.heads();
  p.lse = call.buffer(lse).data;

  const bool decodes = path != Path::simt && suits_decoding(p);
  if (path == Path::sm90 && !decodes) p.next_item = workspace<uint32_t>(1);
  if (path == Path::sm90 && p.bias.data) p.tiled_bias.values = workspace<float>(p.tiled_bias.size());
  // Decoding is short enough for a launch to count, so its kernel checks the lengths itself.
  if (Buffer& lengths = inputs.key_lengths; decodes && lengths && lengths.dtype == DType::i32)
    p.sequences.key_lengths = std::exchange(lengths, {}).as<int32_t>();
  prepare(call.gpu(), p, inputs);
  if (decodes) {
    const int splits = decoding_splits(call.gpu(), p);
    decode(call.gpu(), p, splits, workspace<float>(query_rows() * splits * (p.out.size + 2)));
  } else {
    (path == Path::sm90 ? forward_sm90 : path == Path::sm80 ? forward_sm80 : forward_simt)(call.gpu(), p);
  }
  return lse;
}

inline MaybeTensor Attention::backward(const HeadsView& grad_out, const MaybeTensor& grad_lse, const HeadsView& out,
                                       const Tensor& lse, bool needs_bias, const Options& options) {
  const DType wide = accumulator_of(p.dtype);
  p.out = input(out, out_shape), p.grad_out = input(grad_out, out_shape);
  p.lse = call.contiguous(lse, query_rows(), wide).data;
  p.grad_lse = call.contiguous(grad_lse, query_rows(), wide).data;
  MaybeTensor grad_bias, double_sums;
  if (needs_bias) {
    call.require(options.bias.has_value(), "a bias, for its gradient");
    // The kernels sum over a broadcast atomically, in no fixed order.
    const HeadsShape whole{p.sequences.batch, p.heads, p.sequences.queries, p.sequences.keys};
    grad_bias = call.empty(options.deterministic ? Sizes(whole) : options.bias->sizes(), wide);
    p.grad_bias = dense(*grad_bias);
    // One after another, many terms would lose more than float32 inputs allow.
    if (p.dtype == DType::f32 && query_rows() * p.sequences.keys > kMostFloatTerms * grad_bias->numel()) {
      double_sums = call.empty(grad_bias->sizes(), DType::f64);
      p.grad_bias.data = call.buffer(*double_sums).data, p.grad_bias.element_bytes = sizeof(double);
    }
    clear(call.gpu(), p.grad_bias.data, grad_bias->numel() * p.grad_bias.element_bytes);
  }
  prepare(call.gpu(), p, inputs);
  launch_backward(needs_bias, options.deterministic);
  if (double_sums) call.copy_into(*grad_bias, *double_sums);
  return grad_bias;
}

inline void Attention::launch_backward(bool needs_bias, bool deterministic) {
  // The sm90 kernel forms all three. A gradient that is not wanted has no head size.
  const bool needs_all = p.grad_q.size && p.grad_k.size;
  // The gradient of a bias may be larger than the bias, if that is an expanded view, or if it must repeat exactly.
  if (!needs_all || (needs_bias && (deterministic || !tiles_like(p.grad_bias)))) path = smaller(path, Path::sm80);
  const auto pad_queries = [&](int padding) {
    p.sequences.padding = padding;
    return p.sequences.batch * p.sequences.padded_queries() * p.heads;
  };
  if (path == Path::simt) {
    const int64_t rows = pad_queries(kTightPadding);
    p.row_delta = call.workspace(rows, accumulator_of(p.dtype)).data;
    p.split_lse = call.workspace(2 * rows, accumulator_of(p.dtype)).data;
    return backward_simt(call.gpu(), p);
  }
  // The sums of dQ come in whole tiles, so those of many short sequences would be nearly all padding.
  const int64_t whole_rows = pad_queries(kQueryPadding);
  const int64_t key_rows = int64_t{p.sequences.batch} * p.kv_heads * p.sequences.keys;
  const bool sums_fit =
      whole_rows <= 4 * larger(query_rows(), key_rows) || whole_rows * sm90_head_size(p) <= kSmallSums;
  const bool may_sum = sums_fit && !p.is_heavy() && !p.is_short();
  if (!may_sum) path = Path::sm80;
  // The sm80 path has a kernel for dQ alone, which is slower, but repeats exactly and gives the bias's gradient.
  const bool sums_grad_q = path == Path::sm90 || (may_sum && needs_all && !needs_bias && !deterministic);
  const int64_t rows = sums_grad_q ? whole_rows : pad_queries(kTightPadding);
  const int64_t sums = sums_grad_q ? rows * sm90_head_size(p) : 0;
  const bool renormalizes = p.dtype == DType::f32 && !p.allow_tf32 && (p.grad_q.size || needs_bias);
  float* floats = workspace<float>(sums + (4 + renormalizes) * rows);
  if (renormalizes) p.row_shortfall = floats + sums + 4 * rows;
  p.row_lse = floats + sums, p.row_delta = floats + sums + rows, p.split_lse = floats + sums + 2 * rows;
  if (sums_grad_q) p.grad_q_sums = floats;
  if (path == Path::sm80) return backward_sm80(call.gpu(), p);
  // The widest heads hand over their chunks too often to wait for flags, so their sums are zeroed instead.
  const bool has_flags = deterministic || sm90_head_size(p) <= 128;
  p.next_item = workspace<uint32_t>(1 + (has_flags ? sums / kChunkSize : 0));
  if (has_flags) p.flags = p.next_item + 1;
  p.deterministic = deterministic;
  if (p.bias.data) p.tiled_bias.values = workspace<float>(p.tiled_bias.size());
  if (needs_bias) p.tiled_bias.grads = workspace<float>(p.tiled_bias.size());
  backward_sm90(call.gpu(), p);
}

}  // namespace fastops::attention
