// Attention without tensor cores: float32, float64, odd head sizes, older GPUs. The mathematics and the split of
// backward are those of the sm80 path.
//
// A warp owns four rows, and takes the other side's rows 32 at a time. For the dot products a lane takes one of those
// rows; for the weighted sums it takes columns. Bound by the L1 cache, through which all operands come.
#include "attention/attention.h"
#include "common/memory.cuh"
#include "common/reduce.cuh"
#include "common/runtime/launch.cuh"

namespace fastops::attention {

constexpr int kRows = 4, kWarpsPerBlock = 4;

template <typename T>
using PerRow = Vec<Accumulator<T>, kRows>;

// One head of one sample. Rows past the end repeat the last, so that loads need no guard.
template <typename T>
struct HeadRows {
  T* data;
  int64_t stride;
  int rows, cols;

  FASTOPS_DEVICE HeadRows(const Params& p, const Heads& tensor, int64_t batch, int head, int rows)
      : data(tensor.at<T>(batch, 0, head)), stride(tensor.row_stride), rows(rows), cols(p.head_size) {}

  FASTOPS_DEVICE T* operator[](int row) const { return data + smaller(row, rows - 1) * stride; }

  // The dot products of four rows from `first` on with `other`.
  FASTOPS_DEVICE PerRow<T> dots(int first, const T* other) const {
    PerRow<T> total = {};
    for (int col = 0; col < cols; col += 4) {
      const auto right = load<4>(other + col, cols - col);
      total += total.from([&](int r) { return (load<4>((*this)[first + r] + col, cols - col) * right).sum(); });
    }
    return total;
  }
};

// Four rows of a result, their columns dealt out to the lanes.
template <typename T>
struct RowTotals {
  PerRow<T> columns[kMaxHeadSize / kWarpSize] = {};

  template <typename Visit>
  static FASTOPS_DEVICE void each_column(int cols, Visit&& visit) {
    FASTOPS_UNROLL
    for (int i = 0; i < kMaxHeadSize / kWarpSize; ++i) {
      if (const int col = i * kWarpSize + threadIdx.x; col < cols) visit(i, col);
    }
  }

  // Lane j holds the weights of source row first + j.
  FASTOPS_DEVICE void add(const PerRow<T>& weights, const HeadRows<T>& source, int first) {
    for (int j = 0; j < smaller(source.rows - first, kWarpSize); ++j) {
      const auto weight = weights.map([&](auto w) { return __shfl_sync(kAllLanes, w, j); });
      each_column(source.cols, [&](int i, int col) { columns[i] += weight * widen(source[first + j][col]); });
    }
  }

  FASTOPS_DEVICE void write(const HeadRows<T>& destination, int first, const PerRow<T>& factor) const {
    each_column(destination.cols, [&](int i, int col) {
      FASTOPS_UNROLL
      for (int r = 0; r < kRows; ++r) {
        if (first + r < destination.rows) destination[first + r][col] = narrow<T>(columns[i][r] * factor[r]);
      }
    });
  }
};

struct WarpPlace {
  int64_t batch, flat_head;
  int head, first;

  FASTOPS_DEVICE WarpPlace(int heads, int length) {
    const int64_t warp = int64_t{blockIdx.x} * kWarpsPerBlock + threadIdx.y, per_head = ceil_div(length, kRows);
    flat_head = warp / per_head, first = warp % per_head * kRows;
    batch = flat_head / heads, head = flat_head % heads;
  }

  static LaunchShape shape(int64_t batch, int heads, int length) {
    return {.blocks = ceil_div(batch * heads * ceil_div(length, kRows), kWarpsPerBlock), .threads = kWarpSize, .thread_rows = kWarpsPerBlock};
  }
};

template <typename T>
__global__ void simt_forward_kernel(const __grid_constant__ Params p) {
  using A = Accumulator<T>;
  using Values = PerRow<T>;
  const Mask& mask = p.mask;
  const WarpPlace at(p.heads, mask.queries);
  if (at.batch >= p.batch) return;
  const HeadRows<T> q(p, p.q, at.batch, at.head, mask.queries);
  const HeadRows<T> k(p, p.k, at.batch, at.head / p.group(), mask.keys), v(p, p.v, at.batch, at.head / p.group(), mask.keys);

  RowTotals<T> out;
  Values largest = Values::filled(-kInfinity<A>), total = {};
  for (int start = 0; start < mask.key_end(at.first + kRows - 1); start += kWarpSize) {
    const int key = start + threadIdx.x;
    Values weights = q.dots(at.first, k[key]) * A(p.scale), decay;
    FASTOPS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const A score = mask.allows(at.first + r, key) ? weights[r] : -kInfinity<A>;
      const A peak = fmax(largest[r], reduce_lanes<Max>(score));
      decay[r] = fast_exp(largest[r] - finite_or_zero(peak));
      weights[r] = fast_exp(score - finite_or_zero(peak));
      largest[r] = peak;
    }
    total = total * decay + weights;
    out.each_column(p.head_size, [&](int i, int) { out.columns[i] *= decay; });
    out.add(weights, v, start);
  }

  total = total.map([](A share) { return reduce_lanes<Sum>(share); });
  out.write({p, p.out, at.batch, at.head, mask.queries}, at.first, total.map([](A t) { return t == 0 ? 0 : 1 / t; }));
  A* lse = static_cast<A*>(p.lse) + at.flat_head * mask.queries + at.first;
  if (threadIdx.x == 0) store(lse, largest + total.map([](A t) { return log(t); }), mask.queries - at.first);
}

template <typename T>
__global__ void simt_query_gradient_kernel(const __grid_constant__ BackwardParams p) {
  using A = Accumulator<T>;
  using Values = PerRow<T>;
  const Mask& mask = p.mask;
  const WarpPlace at(p.heads, mask.queries);
  if (at.batch >= p.batch) return;
  const auto of_queries = [&](const Heads& tensor) { return HeadRows<T>(p, tensor, at.batch, at.head, mask.queries); };
  const auto of_keys = [&](const Heads& tensor) { return HeadRows<T>(p, tensor, at.batch, at.head / p.group(), mask.keys); };
  const auto q = of_queries(p.q), out = of_queries(p.out), grad_out = of_queries(p.grad_out), k = of_keys(p.k), v = of_keys(p.v);

  const Values lse = load<kRows>(static_cast<const A*>(p.lse) + at.flat_head * mask.queries + at.first, mask.queries - at.first);
  // The same sum, in the same order, as dO V^T below: where a query sees one key, they cancel exactly.
  const Values delta = Values::from([&](int r) { return grad_out.dots(at.first, out[at.first + r])[r]; });
  A* saved = static_cast<A*>(p.row_terms) + 2 * (at.flat_head * p.padded_queries() + at.first);
  if (threadIdx.x == 0) store(saved, Vec<A, 2 * kRows>::from([&](int i) { return i % 2 ? delta[i / 2] : lse[i / 2]; }), 2 * kRows);
  if (!p.grad_q.data) return;

  RowTotals<T> grad_q;
  for (int start = 0; start < mask.key_end(at.first + kRows - 1); start += kWarpSize) {
    const int key = start + threadIdx.x;
    const Values scores = q.dots(at.first, k[key]) * A(p.scale) - lse, grads = grad_out.dots(at.first, v[key]) - delta;
    grad_q.add(Values::from([&](int r) { return mask.allows(at.first + r, key) ? fast_exp(scores[r]) * grads[r] : 0; }), k, start);
  }
  grad_q.write(of_queries(p.grad_q), at.first, Values::filled(p.scale));
}

template <typename T>
__global__ void simt_key_gradient_kernel(const __grid_constant__ BackwardParams p) {
  using A = Accumulator<T>;
  using Values = PerRow<T>;
  const Mask& mask = p.mask;
  const WarpPlace at(p.kv_heads, mask.keys);
  if (at.batch >= p.batch) return;
  const auto of_keys = [&](const Heads& tensor) { return HeadRows<T>(p, tensor, at.batch, at.head, mask.keys); };
  const auto k = of_keys(p.k), v = of_keys(p.v);

  RowTotals<T> grad_k, grad_v;
  for (int head = at.head * p.group(); head < (at.head + 1) * p.group(); ++head) {
    const HeadRows<T> q(p, p.q, at.batch, head, mask.queries), grad_out(p, p.grad_out, at.batch, head, mask.queries);
    const A* saved = static_cast<const A*>(p.row_terms) + 2 * (at.batch * p.heads + head) * p.padded_queries();
    for (int start = mask.first_query(at.first); start < mask.queries; start += kWarpSize) {
      const int query = smaller(start + static_cast<int>(threadIdx.x), mask.queries - 1);
      const Values scores = k.dots(at.first, q[query]) * A(p.scale) - saved[2 * query];
      const Values weights = Values::from([&](int r) { return mask.allows(query, at.first + r) ? fast_exp(scores[r]) : 0; });
      grad_v.add(weights, grad_out, start);
      grad_k.add(weights * (v.dots(at.first, grad_out[query]) - saved[2 * query + 1]), q, start);
    }
  }
  grad_k.write(of_keys(p.grad_k), at.first, Values::filled(p.scale));
  grad_v.write(of_keys(p.grad_v), at.first, Values::filled(1));
}

void forward_simt(const Gpu& gpu, const Params& p) {
  with_float_type(p.dtype, [&]<typename T>(T) {
    launch(simt_forward_kernel<T>, gpu, WarpPlace::shape(p.batch, p.heads, p.mask.queries), p);
  });
}

void backward_simt(const Gpu& gpu, const BackwardParams& p) {
  with_float_type(p.dtype, [&]<typename T>(T) {
    launch(simt_query_gradient_kernel<T>, gpu, WarpPlace::shape(p.batch, p.heads, p.mask.queries), p);
    if (p.grad_k.data) launch(simt_key_gradient_kernel<T>, gpu, WarpPlace::shape(p.batch, p.kv_heads, p.mask.keys), p);
  });
}

}  // namespace fastops::attention
