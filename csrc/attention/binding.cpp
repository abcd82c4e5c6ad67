#include "attention/problem.h"

namespace fastops::attention {
namespace {

// The arguments that forward and backward share, in the schemas' order.
#define FASTOPS_OPTION_PARAMETERS                                                                                    \
  MaybeTensor bias, MaybeTensor key_mask, MaybeTensor key_lengths, MaybeTensor query_starts, MaybeTensor key_starts, \
      MaybeTensor seed, int64_t before, int64_t after, bool from_top, bool heads_first, bool deterministic,          \
      double scale, double softcap, double dropout, bool transposed, MaybeTensor sinks, bool allow_tf32
#define FASTOPS_OPTIONS                                                                                         \
  Options {                                                                                                     \
    bias, key_mask, key_lengths, query_starts, key_starts, seed, before, after, from_top, deterministic, scale, \
        softcap, dropout, sinks, allow_tf32                                                                     \
  }

// `shape` is [batch, length, heads, head size].
Tensor empty_heads(const Call& call, HeadsShape shape, DType dtype, bool heads_first, bool transposed) {
  if (transposed) std::swap(shape[1], shape[2]);
  if (heads_first == transposed) return call.empty(shape, dtype);
  const int64_t outer = larger(shape[1], 1) * shape[3];
  return call.empty(shape, {larger(shape[2], 1) * outer, shape[3], outer, 1}, dtype);
}

std::tuple<Tensor, Tensor> forward(Tensor q, Tensor k, Tensor v, FASTOPS_OPTION_PARAMETERS) {
  Call call("flash_attention", q);
  const auto view = [&](const Tensor& tensor) { return HeadsView(call, tensor).transposed_if(transposed); };
  Attention attention(call, view(q), view(k), view(v), FASTOPS_OPTIONS);
  Tensor out = empty_heads(call, attention.out_shape, attention.p.dtype, heads_first, transposed);
  return {out, attention.forward(view(out))};
}

std::tuple<MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor> backward(Tensor grad_out, MaybeTensor grad_lse,
                                                                        Tensor out, Tensor lse, bool needs_q,
                                                                        bool needs_kv, bool needs_bias, Tensor q,
                                                                        Tensor k, Tensor v, FASTOPS_OPTION_PARAMETERS) {
  Call call("flash_attention_backward", q);
  const Options options = FASTOPS_OPTIONS;
  const auto view = [&](const Tensor& tensor) { return HeadsView(call, tensor).transposed_if(transposed); };
  const HeadsView queries = view(q), keys = view(k), values = view(v);
  Attention attention(call, queries, keys, values, options);
  BackwardParams& p = attention.p;
  const auto gradient = [&](bool needed, const HeadsView& like, Heads& place) -> MaybeTensor {
    if (!needed) return std::nullopt;
    Tensor result = empty_heads(call, like.sizes, p.dtype, heads_first, transposed);
    place = view(result).heads();
    return result;
  };
  MaybeTensor grad_q = gradient(needs_q, queries, p.grad_q), grad_k = gradient(needs_kv, keys, p.grad_k),
              grad_v = gradient(needs_kv, values, p.grad_v);
  return {grad_q, grad_k, grad_v, attention.backward(view(grad_out), grad_lse, view(out), lse, needs_bias, options)};
}

// The result has the rank of `qkv`.
std::tuple<Tensor, Tensor> packed_forward(Tensor qkv, int64_t kv_heads, int64_t head_size, FASTOPS_OPTION_PARAMETERS) {
  Call call("packed_flash_attention_forward", qkv);
  const auto [q, k, v] = HeadsView(call, qkv, head_size).unpack(call, kv_heads);
  Attention attention(call, q, k, v, FASTOPS_OPTIONS);
  const auto [batch, length, heads, size] = attention.out_shape;
  Tensor out = qkv.dim() == 3 ? call.empty({batch, length, heads * size}, attention.p.dtype)
                              : call.empty(attention.out_shape, attention.p.dtype);
  return {out, attention.forward({call, out, head_size})};
}

std::tuple<Tensor, MaybeTensor> packed_backward(Tensor grad_out, MaybeTensor grad_lse, Tensor out, Tensor lse,
                                                bool needs_bias, Tensor qkv, int64_t kv_heads, int64_t head_size,
                                                FASTOPS_OPTION_PARAMETERS) {
  Call call("packed_flash_attention_backward", qkv);
  const Options options = FASTOPS_OPTIONS;
  const auto [q, k, v] = HeadsView(call, qkv, head_size).unpack(call, kv_heads);
  Attention attention(call, q, k, v, options);
  BackwardParams& p = attention.p;
  Tensor grad_qkv = call.empty(qkv.sizes(), p.dtype);
  const auto [grad_q, grad_k, grad_v] = HeadsView(call, grad_qkv, head_size).unpack(call, kv_heads);
  p.grad_q = grad_q.heads(), p.grad_k = grad_k.heads(), p.grad_v = grad_v.heads();
  return {grad_qkv,
          attention.backward({call, grad_out, head_size}, grad_lse, {call, out, head_size}, lse, needs_bias, options)};
}

Tensor sink_terms(Tensor grad_out, MaybeTensor grad_lse, Tensor out, Tensor lse, Tensor sinks) {
  Call call("attention_sink_terms", out);
  const DType dtype = dtype_of(out), wide = accumulator_of(dtype);
  const HeadsShape shape = HeadsView(call, out).sizes;
  const auto [batch, queries, heads, size] = shape;
  call.require(larger(larger(batch, queries), larger(heads, size)) < kUnlimited, "sizes below 2^29");
  const auto rows_of = [&](const Tensor& tensor) {
    const HeadsView view(call, tensor);
    call.require(dtype_of(tensor) == dtype && view.sizes == shape, "matching shapes and one dtype");
    return (view.has_contiguous_rows() ? view : view.copy(call)).heads();
  };
  BackwardParams p{};
  p.dtype = dtype, p.sequences.batch = batch, p.sequences.queries = queries, p.heads = heads;
  p.out = rows_of(out), p.grad_out = rows_of(grad_out);
  p.lse = call.contiguous(lse, batch * queries * heads, wide).data;
  p.grad_lse = call.contiguous(grad_lse, batch * queries * heads, wide).data;
  p.sinks = call.side_operand(sinks, heads, wide);
  Tensor terms = call.empty({batch, queries, heads}, wide);
  sink_gradient_terms(call.gpu(), p, call.buffer(terms).data);
  return terms;
}

void append_to_cache_(Tensor k_cache, Tensor v_cache, Tensor lengths, Tensor k, Tensor v) {
  Call call("append_to_cache_", k_cache);
  call.require(k_cache.dim() == 4 && k.dim() == 4 && k_cache.size(1) < kUnlimited, "4-D tensors");
  CacheParams p{.batch = k.size(0), .rows = int(k.size(1)), .capacity = int(k_cache.size(1)), .heads = int(k.size(2))};
  for (int i = 0; i < 2; ++i) {
    const HeadsView cache(call, i ? v_cache : k_cache), fresh(call, i ? v : k);
    call.require(
        dtype_of(cache.tensor) == dtype_of(k) && dtype_of(fresh.tensor) == dtype_of(k) && cache.has_contiguous_rows(),
        "caches with contiguous rows, and one dtype");
    call.require(cache.sizes == HeadsShape{p.batch, p.capacity, p.heads, cache.sizes[3]} &&
                     fresh.sizes == HeadsShape{p.batch, p.rows, p.heads, cache.sizes[3]},
                 "matching shapes");
    p.cache[i] = cache.heads();
    p.fresh[i] = (fresh.has_contiguous_rows() ? fresh : fresh.copy(call)).heads();
  }
  call.require(dtype_of(lengths) == DType::i32 && lengths.is_contiguous(), "contiguous int32 lengths");
  p.lengths = call.contiguous(lengths, p.batch).as<int32_t>();
  append_to_cache(call.gpu(), dtype_of(k), p);
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("flash_attention", TORCH_BOX(&forward));
  library.impl("flash_attention_backward", TORCH_BOX(&backward));
  library.impl("packed_flash_attention_forward", TORCH_BOX(&packed_forward));
  library.impl("packed_flash_attention_backward", TORCH_BOX(&packed_backward));
  library.impl("attention_sink_terms", TORCH_BOX(&sink_terms));
  library.impl("append_to_cache_", TORCH_BOX(&append_to_cache_));
}

}  // namespace fastops::attention
