#include "binding/call.h"
#include "reduce/reduce.h"

namespace fastops {
namespace {

// A set of dimensions is a bit mask. Results keep the reduced ones, with size 1.
bool has(int64_t dims, int dim) { return dims >> dim & 1; }

int64_t product(const Shape& sizes, size_t begin, size_t end) {
  return std::accumulate(sizes.begin() + begin, sizes.begin() + end, int64_t{1}, std::multiplies());
}

// The dimensions of a dense tensor, outermost first.
std::vector<int> memory_order(const Tensor& x) {
  std::vector<int> order(x.dim());
  std::iota(order.begin(), order.end(), 0);
  if (x.is_contiguous()) return order;
  const Shape strides = strides_of(x);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return strides[a] > strides[b]; });
  return order;
}

void reduce_in_slices(Call& call, ReduceParams p) {
  if (const int64_t slices = slices_for(call.gpu(), p); slices > 1) {
    const Buffer partial = call.workspace(p.outer * slices * p.inner, accumulator_of(p.in.dtype));
    reduce(call.gpu(), {p.reduction, p.in, partial, p.outer, p.length, p.inner, 1, slices});
    p.in = partial, p.length = slices;
  }
  reduce(call.gpu(), p);
}

// Works in the order of memory, so that a permuted input needs no copy. Each run of adjacent reduced dimensions is one
// stage, and only the last stage rounds.
Tensor reduced(Call& call, Reduction reduction, const Tensor& input, int64_t dims, double divisor, DType dtype) {
  const DType accumulator = accumulator_of(dtype_of(input));
  call.require_accumulates_in(dtype, accumulator);
  Shape shape = shape_of(input);
  for (size_t dim = 0; dim < shape.size(); ++dim) shape[dim] = has(dims, dim) ? 1 : shape[dim];
  Tensor out = call.empty(shape, dtype);
  if (out.numel() == 0) return out;
  if (input.numel() == 0) {
    reduce(call.gpu(), {reduction, call.buffer(input), call.buffer(out), 1, 0, out.numel(), divisor});
    return out;
  }

  const Tensor x = is_dense(input) ? input : call.copy_of(input);
  const std::vector<int> order = memory_order(x);
  Shape runs = {1}, strides(shape.size());  // kept, reduced, kept, ...
  for (int dim : order) {
    if (x.size(dim) > 1 && has(dims, dim) != (runs.size() % 2 == 0)) runs.push_back(1);
    runs.back() *= x.size(dim);
  }
  while (runs.size() < 3 || runs.size() % 2 == 0) runs.push_back(1);
  int64_t stride = 1;
  for (auto dim = order.rbegin(); dim != order.rend(); stride *= shape[*dim++]) strides[*dim] = stride;
  const Tensor result = view_of(out, shape, strides).is_contiguous() ? out : call.empty(shape, strides, dtype);

  Buffer in = call.buffer(x);
  for (int64_t inner = 1, run = runs.size() - 2; run > 0; run -= 2) {
    inner *= runs[run + 1];
    const int64_t outer = product(runs, 0, run);
    const Buffer next = run == 1 ? call.buffer(result) : call.workspace(outer * inner, accumulator);
    reduce_in_slices(call, {reduction, in, next, outer, runs[run], inner, run == 1 ? divisor : 1});
    in = next;
  }
  if (result.get() != out.get()) Call::copy_into(out, result);
  return out;
}

Tensor sum(Tensor x, int64_t dims, int64_t divisor, ScalarType dtype) {
  Call call("sum", x);
  return reduced(call, Reduction::sum, x, dims, divisor, dtype_of(dtype));
}

Tensor amax(Tensor x, int64_t dims) {
  Call call("amax", x);
  return reduced(call, Reduction::max, x, dims, 1, dtype_of(x));
}

Tensor amax_backward(Tensor grad, Tensor x, Tensor maximum, int64_t dims) {
  Call call("amax_backward", x);
  const DType dtype = dtype_of(x);
  call.require(dtype_of(grad) == dtype && dtype_of(maximum) == dtype, "one dtype");
  const Shape shape = shape_of(x);
  Tensor grad_x = call.empty_like(x, dtype);
  const Strided marks = call.broadcast(grad_x, shape);
  mark_maxima(call.gpu(), shape, marks, call.broadcast(x, shape), call.broadcast(maximum, shape));
  const Tensor ties = reduced(call, Reduction::sum, grad_x, dims, 1, accumulator_of(dtype));
  share_among_marks(call.gpu(), shape, marks, call.broadcast(grad, shape), call.broadcast(ties, shape));
  return grad_x;
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("sum", TORCH_BOX(&sum));
  library.impl("amax", TORCH_BOX(&amax));
  library.impl("amax_backward", TORCH_BOX(&amax_backward));
}

}  // namespace fastops
