// A sink is a logit whose value is zero, so each query adds this to its gradient:
//   exp(sink - lse) * (dlse - sum(dO * O))
//
// Eight lanes share a query. Bound by memory: it reads O and dO.
#include "attention/row_sum.cuh"
#include "common/reduce.cuh"
#include "common/runtime/launch.cuh"

namespace fastops::attention {

constexpr int kLanesPerRow = 8, kRowsPerBlock = 32;

template <typename T>
__global__ void sink_gradient_kernel(const __grid_constant__ BackwardParams p, Accumulator<T>* terms, int64_t rows) {
  using A = Accumulator<T>;
  constexpr int kWidth = kVectorWidth<T>;
  const int64_t wanted = thread_in_grid() / kLanesPerRow, row = smaller(wanted, rows - 1);
  const int64_t token = row / p.heads, batch = token / p.sequences.queries;
  const int head = row - token * p.heads, query = token - batch * p.sequences.queries,
            lane = threadIdx.x % kLanesPerRow;

  const T *out = p.out.at<T>(batch, query, head), *grad_out = p.grad_out.at<T>(batch, query, head);
  A delta = 0;
  for (int col = kWidth * lane; col < p.out.size; col += kWidth * kLanesPerRow)
    delta += (load<kWidth>(out + col, p.out.size - col) * load<kWidth>(grad_out + col, p.out.size - col)).sum();
  delta = reduce_lanes<Sum>(delta, kLanesPerRow);
  if (lane > 0 || wanted >= rows) return;

  const int64_t place = (batch * p.heads + head) * p.sequences.queries + query;
  if (p.grad_lse) delta -= static_cast<const A*>(p.grad_lse)[place];
  const SplitLse<A> lse{0, static_cast<const A*>(p.lse)[place]};
  terms[row] = lse.rest == -kInfinity<A> ? 0 : -fast_exp(lse.subtracted_from(sink_of<A>(p, head))) * delta;
}

void sink_gradient_terms(const Gpu& gpu, const BackwardParams& p, void* terms) {
  const int64_t rows = int64_t{p.sequences.batch} * p.sequences.queries * p.heads;
  with_float_type(p.dtype, [&]<typename T>(T) {
    launch(sink_gradient_kernel<T>, gpu,
           {.blocks = ceil_div(rows, kRowsPerBlock), .threads = kRowsPerBlock * kLanesPerRow}, p,
           static_cast<Accumulator<T>*>(terms), rows);
  });
}

}  // namespace fastops::attention
