#include <numbers>

#include "attention/attention.h"
#include "binding/call.h"

namespace fastops::attention {
namespace {

class Attention {
 public:
  Attention(const char* op, const Tensor& q, const Tensor& k, const Tensor& v, bool causal, double scale)
      : call(op, q) {
    call.require(q.dim() == 4 && k.dim() == 4 && k.size(0) == q.size(0) && k.size(3) == q.size(3),
                 "4-D q and k that agree");
    call.require(k.size(2) > 0 && q.size(2) % k.size(2) == 0, "query heads in whole groups");
    call.require(q.size(3) > 0 && q.size(3) <= kMaxHeadSize && larger(q.size(1), k.size(1)) < 1 << 29,
                 "a head size up to 256, and lengths below 2^29");
    p.dtype = dtype_of(q);
    p.batch = q.size(0), p.heads = q.size(2), p.kv_heads = k.size(2), p.head_size = q.size(3);
    p.mask = (causal ? Mask::causal : Mask::full)(q.size(1), k.size(1));
    p.scale = scale, p.scale_log2 = scale * std::numbers::log2e;
    path = path_for(call.gpu(), p.dtype, p.head_size, scale);
    p.q = input(q, q), p.k = input(k, k), p.v = input(v, k);
  }

  // Copies a tensor whose rows the path cannot address.
  Heads input(const Tensor& tensor, const Tensor& model) {
    call.require(dtype_of(tensor) == p.dtype && tensor.sizes().equals(model.sizes()), "matching shapes and one dtype");
    return heads_of(is_addressable(tensor) ? tensor : call.copy_of(tensor));
  }

  Heads output(const MaybeTensor& tensor, const Tensor& model) {
    if (!tensor) return {};
    call.require(dtype_of(*tensor) == p.dtype && tensor->sizes().equals(model.sizes()) && is_addressable(*tensor),
                 "outputs like the inputs, with aligned rows");
    return heads_of(*tensor);
  }

  Call call;
  BackwardParams p{};
  Path path;

 private:
  Heads heads_of(const Tensor& tensor) const {
    return {call.buffer(tensor).data, tensor.stride(0), tensor.stride(1), tensor.stride(2)};
  }

  bool is_addressable(const Tensor& tensor) const {
    if (tensor.numel() == 0) return true;
    const int vector = path == Path::simt ? 1 : 8;
    bool addressable = (tensor.stride(3) == 1 || p.head_size == 1) &&
                       reinterpret_cast<uintptr_t>(call.buffer(tensor).data) % (2 * vector) == 0;
    for (int dim = 0; dim < 3; ++dim) addressable &= tensor.size(dim) == 1 || tensor.stride(dim) % vector == 0;
    return addressable;
  }
};

std::tuple<Tensor, Tensor> attend(Tensor q, Tensor k, Tensor v, bool causal, double scale) {
  Attention attention("attention", q, k, v, causal, scale);
  BackwardParams& p = attention.p;
  Tensor out = attention.call.empty(shape_of(q), p.dtype);
  Tensor lse = attention.call.empty({p.batch, p.heads, p.mask.queries}, accumulator_of(p.dtype));
  p.out = attention.output(out, q);
  p.lse = attention.call.buffer(lse).data;
  (attention.path == Path::simt ? forward_simt : forward_sm80)(attention.call.gpu(), p);
  return {out, lse};
}

// The gradients may be views into one packed tensor.
void attend_backward(MaybeTensor grad_q, MaybeTensor grad_k, MaybeTensor grad_v, Tensor grad_out, Tensor q, Tensor k,
                     Tensor v, Tensor out, Tensor lse, bool causal, double scale) {
  Attention attention("attention_backward_into", q, k, v, causal, scale);
  Call& call = attention.call;
  BackwardParams& p = attention.p;
  call.require(grad_k.has_value() == grad_v.has_value(), "the gradients of k and v together");
  p.out = attention.input(out, q), p.grad_out = attention.input(grad_out, q);
  p.grad_q = attention.output(grad_q, q), p.grad_k = attention.output(grad_k, k),
  p.grad_v = attention.output(grad_v, k);
  p.lse = call.contiguous(lse, p.batch * p.heads * p.mask.queries, accumulator_of(p.dtype)).data;
  p.row_terms = call.workspace(2 * p.batch * p.heads * p.padded_queries(), accumulator_of(p.dtype)).data;
  (attention.path == Path::simt ? backward_simt : backward_sm80)(call.gpu(), p);
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("attention", TORCH_BOX(&attend));
  library.impl("attention_backward_into", TORCH_BOX(&attend_backward));
}

}  // namespace fastops::attention
