#include <cmath>
#include <utility>

#include "attention/attention.h"
#include "binding/call.h"

namespace fastops::attention {
namespace {

// The arguments that forward and backward share, in the schemas' order.
#define FASTOPS_OPTION_PARAMETERS                                                                                    \
  MaybeTensor bias, MaybeTensor key_mask, MaybeTensor key_lengths, MaybeTensor query_starts, MaybeTensor key_starts, \
      MaybeTensor seed, int64_t before, int64_t after, bool from_top, bool heads_first, bool deterministic,          \
      double scale, double softcap, double dropout
#define FASTOPS_OPTIONS                                                                                           \
  Options {                                                                                                       \
    bias, key_mask, key_lengths, query_starts, key_starts, seed, before, after, from_top, scale, softcap, dropout \
  }

struct Options {
  const MaybeTensor &bias, &key_mask, &key_lengths, &query_starts, &key_starts, &seed;
  int64_t before, after;
  bool from_top;
  double scale, softcap, dropout;
};

void* data_of(const Call& call, const Tensor& tensor) {
  call.require(call.holds(tensor), "all tensors on one device");
  return tensor.numel() ? const_cast<void*>(tensor.const_data_ptr()) : nullptr;
}

Heads heads_of(const Call& call, const Tensor& tensor) {
  return {data_of(call, tensor), tensor.stride(0), tensor.stride(1), tensor.stride(2),
          static_cast<int>(tensor.size(3))};
}

bool has_contiguous_rows(const Tensor& tensor) {
  return tensor.stride(3) == 1 || tensor.size(3) == 1 || tensor.numel() == 0;
}

class Attention {
 public:
  Attention(const char* op, const Tensor& q, const Tensor& k, const Tensor& v, const Options& options) : call(op, q) {
    call.require(q.dim() == 4 && k.dim() == 4 && v.dim() == 4, "4-D q, k and v");
    call.require(k.size(2) > 0 && q.size(2) % k.size(2) == 0, "query heads in whole groups");
    call.require(smaller(q.size(3), v.size(3)) > 0 && larger(q.size(3), v.size(3)) <= kMaxHeadSize,
                 "head sizes up to 256");
    call.require(larger(larger(q.size(0), q.size(1)), k.size(1)) < kUnlimited, "a batch and lengths below 2^29");
    p.dtype = dtype_of(q);
    p.heads = q.size(2), p.kv_heads = k.size(2), p.group = p.heads / p.kv_heads;
    describe_sequences(q, k, options);
    describe_scores(options);

    // TMA cannot describe an empty tensor, and does not stop at a length, past which a cache may hold anything.
    const bool fits_tensor_cores = size_of(p.dtype) == 2 && q.size(3) % 8 == 0 && v.size(3) % 8 == 0;
    const bool fits_sm90 = !options.bias && !options.key_lengths && q.numel() > 0 && k.numel() > 0;
    path = smaller(best_path(call.gpu()), !fits_tensor_cores ? Path::simt : fits_sm90 ? Path::sm90 : Path::sm80);

    q_shape = shape_of(q);
    k_shape = {q.size(0), k.size(1), k.size(2), q.size(3)};
    v_shape = {q.size(0), k.size(1), k.size(2), v.size(3)};
    out_shape = {q.size(0), q.size(1), q.size(2), v.size(3)};
    p.q = input(q, q_shape), p.k = input(k, k_shape), p.v = input(v, v_shape);
  }

  // Copies a tensor whose rows the path cannot address.
  Heads input(const Tensor& tensor, const Shape& shape) {
    call.require(dtype_of(tensor) == p.dtype && shape_of(tensor) == shape, "matching shapes and one dtype");
    return heads_of(call, is_addressable(tensor) ? tensor : call.copy_of(tensor));
  }

  Heads output(const MaybeTensor& tensor, const Shape& shape) {
    if (!tensor) return {};
    call.require(dtype_of(*tensor) == p.dtype && shape_of(*tensor) == shape && is_addressable(*tensor),
                 "outputs like the inputs, with aligned rows");
    return heads_of(call, *tensor);
  }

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

  int64_t query_rows() const { return int64_t{p.sequences.batch} * p.heads * p.sequences.queries; }

  Call call;
  BackwardParams p{};
  SequenceInputs inputs{};
  Path path;
  Shape q_shape, k_shape, v_shape, out_shape;

 private:
  void describe_sequences(const Tensor& q, const Tensor& k, const Options& options) {
    Sequences& s = p.sequences;
    const auto limit = [](int64_t width) -> int { return width < 0 ? kUnlimited : smaller(width, kUnlimited); };
    s.batch = q.size(0), s.queries = q.size(1), s.keys = k.size(1);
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
  }

  bool is_addressable(const Tensor& tensor) const {
    if (path == Path::simt || tensor.numel() == 0) return has_contiguous_rows(tensor);
    bool addressable = has_contiguous_rows(tensor) && reinterpret_cast<uintptr_t>(data_of(call, tensor)) % 16 == 0;
    for (int dim = 0; dim < 3; ++dim) {
      addressable &=
          tensor.size(dim) == 1 || (tensor.stride(dim) % 8 == 0 && (tensor.stride(dim) > 0 || path != Path::sm90));
    }
    return addressable;
  }
};

// A tile of the other kernels would be nearly empty, and too few of them would read the keys.
bool suits_decoding(const Params& p) {
  const Sequences& s = p.sequences;
  return s.queries <= 16 && s.keys > 128 && !s.packed && !p.bias.data && !p.seed;
}

std::tuple<Tensor, Tensor> attend(Tensor q, Tensor k, Tensor v, FASTOPS_OPTION_PARAMETERS) {
  Attention attention("attention", q, k, v, FASTOPS_OPTIONS);
  Call& call = attention.call;
  BackwardParams& p = attention.p;
  const Shape& shape = attention.out_shape;
  const int64_t head_stride = larger(shape[1], 1) * shape[3];
  Tensor out = heads_first ? call.empty(shape, {larger(shape[2], 1) * head_stride, shape[3], head_stride, 1}, p.dtype)
                           : call.empty(shape, p.dtype);
  Tensor lse = call.empty({p.sequences.batch, p.heads, p.sequences.queries}, accumulator_of(p.dtype));
  if (lse.numel() == 0) return {out, lse};
  p.out = attention.output(out, shape);
  p.lse = call.buffer(lse).data;

  const bool decodes = attention.path != Path::simt && suits_decoding(p);
  if (attention.path == Path::sm90 && !decodes) p.next_item = attention.workspace<uint32_t>(1);
  // Decoding is short enough for a launch to count, so its kernel checks the lengths itself.
  if (Buffer& lengths = attention.inputs.key_lengths; decodes && lengths && lengths.dtype == DType::i32)
    p.sequences.key_lengths = std::exchange(lengths, {}).as<int32_t>();
  prepare(call.gpu(), p, attention.inputs);
  if (decodes) {
    const int splits = decoding_splits(call.gpu(), p);
    decode(call.gpu(), p, splits, attention.workspace<float>(attention.query_rows() * splits * (p.out.size + 1)));
  } else {
    (attention.path == Path::sm90   ? forward_sm90
     : attention.path == Path::sm80 ? forward_sm80
                                    : forward_simt)(call.gpu(), p);
  }
  return {out, lse};
}

// The gradients may be views into one packed tensor.
void attend_backward(MaybeTensor grad_q, MaybeTensor grad_k, MaybeTensor grad_v, MaybeTensor grad_bias, Tensor grad_out,
                     MaybeTensor grad_lse, Tensor out, Tensor lse, Tensor q, Tensor k, Tensor v,
                     FASTOPS_OPTION_PARAMETERS) {
  Attention attention("attention_backward_into", q, k, v, FASTOPS_OPTIONS);
  Call& call = attention.call;
  BackwardParams& p = attention.p;
  const DType wide = accumulator_of(p.dtype);
  call.require(grad_k.has_value() == grad_v.has_value(), "the gradients of k and v together");
  // The sm90 kernel forms all three.
  const Path path = grad_q && grad_k ? attention.path : smaller(attention.path, Path::sm80);
  p.out = attention.input(out, attention.out_shape), p.grad_out = attention.input(grad_out, attention.out_shape);
  p.grad_q = attention.output(grad_q, attention.q_shape);
  p.grad_k = attention.output(grad_k, attention.k_shape);
  p.grad_v = attention.output(grad_v, attention.v_shape);
  p.lse = call.contiguous(lse, attention.query_rows(), wide).data;
  p.grad_lse = call.contiguous(grad_lse, attention.query_rows(), wide).data;
  if (grad_bias) {
    call.require(bias && dtype_of(*grad_bias) == wide && grad_bias->is_contiguous(),
                 "a bias, and a contiguous gradient for it in the accumulator's dtype");
    p.grad_bias = attention.dense(*grad_bias);
    clear(call.gpu(), p.grad_bias.data, grad_bias->numel() * size_of(wide));
  }
  prepare(call.gpu(), p, attention.inputs);

  const int64_t rows = p.sequences.batch * p.sequences.padded_queries() * p.heads;
  if (path == Path::simt) {
    p.row_delta = call.workspace(rows, wide).data;
    return backward_simt(call.gpu(), p);
  }
  // The sm80 path has a kernel for dQ alone, which is slower, but repeats exactly and gives the bias's gradient.
  const bool sums_grad_q = path == Path::sm90 || (grad_q && grad_k && !grad_bias && !deterministic);
  const int64_t sums = sums_grad_q ? rows * sm90_head_size(p) : 0;
  float* floats = attention.workspace<float>(sums + 2 * rows);
  p.row_lse = floats + sums, p.row_delta = floats + sums + rows;
  if (sums_grad_q) p.grad_q_sums = floats;
  if (path == Path::sm80) return backward_sm80(call.gpu(), p);
  // The widest heads hand over their chunks too often to wait for flags, so their sums are zeroed instead.
  const bool has_flags = deterministic || sm90_head_size(p) < kMaxHeadSize;
  p.next_item = attention.workspace<uint32_t>(1 + (has_flags ? sums / kChunkSize : 0));
  if (has_flags) p.flags = p.next_item + 1;
  p.deterministic = deterministic;
  backward_sm90(call.gpu(), p);
}

void append_to_cache_(Tensor k_cache, Tensor v_cache, Tensor lengths, Tensor k, Tensor v) {
  Call call("append_to_cache_", k_cache);
  call.require(k_cache.dim() == 4 && k.dim() == 4 && k_cache.size(1) < kUnlimited, "4-D tensors");
  CacheParams p{.batch = k.size(0), .rows = int(k.size(1)), .capacity = int(k_cache.size(1)), .heads = int(k.size(2))};
  for (int i = 0; i < 2; ++i) {
    const Tensor &cache = i ? v_cache : k_cache, &fresh = i ? v : k;
    call.require(cache.dim() == 4 && dtype_of(cache) == dtype_of(k) && dtype_of(fresh) == dtype_of(k) &&
                     has_contiguous_rows(cache),
                 "4-D caches with contiguous rows, and one dtype");
    call.require(shape_of(cache) == Shape{p.batch, p.capacity, p.heads, cache.size(3)} &&
                     shape_of(fresh) == Shape{p.batch, p.rows, p.heads, cache.size(3)},
                 "matching shapes");
    p.cache[i] = heads_of(call, cache);
    p.fresh[i] = heads_of(call, has_contiguous_rows(fresh) ? fresh : call.copy_of(fresh));
  }
  call.require(dtype_of(lengths) == DType::i32 && lengths.is_contiguous(), "contiguous int32 lengths");
  p.lengths = call.contiguous(lengths, p.batch).as<int32_t>();
  append_to_cache(call.gpu(), dtype_of(k), p);
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("attention", TORCH_BOX(&attend));
  library.impl("attention_backward_into", TORCH_BOX(&attend_backward));
  library.impl("append_to_cache_", TORCH_BOX(&append_to_cache_));
}

}  // namespace fastops::attention
