// Attention without tensor cores: float32, float64, odd head sizes, older GPUs. The mathematics and the split of
// backward are those of the sm80 path.
//
// A warp owns four rows, and takes the other side's rows 32 at a time. For the dot products a lane takes one of those
// rows; for the weighted sums it takes columns. Bound by the L1 cache, through which all operands come.
#include "attention/dropout.cuh"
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

  static FASTOPS_DEVICE HeadRows of_queries(const Heads& tensor, const Sequence& s, int head) {
    return {tensor.at<T>(s.batch, s.first_query, head), tensor.row_stride, s.mask.queries, tensor.size};
  }

  static FASTOPS_DEVICE HeadRows of_keys(const Heads& tensor, const Sequence& s, int head, int rows) {
    return {tensor.at<T>(s.batch, s.first_key, head), tensor.row_stride, rows, tensor.size};
  }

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

  // Lane j holds the weights of source row first + j. A block is summed on its own, so that rounding errors grow
  // slowly.
  FASTOPS_DEVICE void add(const PerRow<T>& weights, const HeadRows<T>& source, int first) {
    RowTotals block;
    for (int j = 0; j < smaller(source.rows - first, kWarpSize); ++j) {
      const auto weight = weights.map([&](auto w) { return __shfl_sync(kAllLanes, w, j); });
      each_column(source.cols, [&](int i, int col) { block.columns[i] += weight * widen(source[first + j][col]); });
    }
    each_column(source.cols, [&](int i, int) { columns[i] += block.columns[i]; });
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

// A score as the softmax takes it.
template <typename T>
struct Score {
  using A = Accumulator<T>;
  A logit = -kInfinity<A>, slope = 1;
  A survival = 1;  // what dropout multiplies its probability by

  FASTOPS_DEVICE Score(const Params& p, const Sequence& s, int head, int query, int key, A dot) {
    if (query >= s.mask.queries || !s.mask.allows(query, key)) return;
    logit = dot * A(p.exact.scale);
    if (p.exact.cap > 0) {
      const A ratio = tanh(dot * A(p.exact.scale_over_cap));
      logit = A(p.exact.cap) * ratio, slope = 1 - ratio * ratio;
    }
    if (p.bias.data) {
      const int64_t place = p.bias.offset(s.batch, head, query, key);
      if (p.bias.element_bytes == 1)
        logit = static_cast<const bool*>(p.bias.data)[place] ? logit : -kInfinity<A>;
      else if (p.bias.element_bytes == sizeof(T))
        logit += widen(static_cast<const T*>(p.bias.data)[place]);
      else
        logit += static_cast<const A*>(p.bias.data)[place];
    }
    if (p.seed) survival = Dropout(p, s, head).keeps(query, key) ? A(p.exact.keep) : 0;
  }

  FASTOPS_DEVICE A probability(A lse) const { return logit == -kInfinity<A> ? 0 : fast_exp(logit - lse); }
};

template <Side kSide>
FASTOPS_DEVICE bool find_rows(const Params& p, const Tiling& tiling, Tile& tile) {
  const uint32_t item = blockIdx.x * kWarpsPerBlock + threadIdx.y;
  return item < tiling.items && tiling.locate<kSide, kRows>(p.sequences, item, tile);
}

// Calls visit(first key) for each block of 32 keys that the warp's queries see.
template <typename Visit>
FASTOPS_DEVICE void each_key_block(const Tile& tile, Visit&& visit) {
  const int end = tile.mask.key_end(tile.first, kRows);
  for (int key = tile.mask.key_begin(tile.first); (key = tile.mask.next_block(key, kWarpSize, end)) < end;
       key += kWarpSize)
    visit(key);
}

template <typename T>
__global__ void __launch_bounds__(kWarpsPerBlock* kWarpSize, 2)
    simt_forward_kernel(const __grid_constant__ Params p, const Tiling tiling) {
  using A = Accumulator<T>;
  using Values = PerRow<T>;
  using Rows = HeadRows<T>;
  Tile tile;
  if (!find_rows<Side::queries>(p, tiling, tile)) return;
  const auto of_keys = [&](const Heads& tensor) {
    return Rows::of_keys(tensor, tile, tile.head / p.group, tile.mask.keys);
  };
  const Rows q = Rows::of_queries(p.q, tile, tile.head), k = of_keys(p.k), v = of_keys(p.v);

  RowTotals<T> out;
  Values largest = Values::filled(-kInfinity<A>), total = {};
  each_key_block(tile, [&](int start) FASTOPS_INLINE {
    const int key = start + threadIdx.x;
    Values weights = q.dots(tile.first, k[key]), decay;
    FASTOPS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Score<T> score(p, tile, tile.head, tile.first + r, key, weights[r]);
      const A peak = fmax(largest[r], reduce_lanes<Max>(score.logit));
      const A weight = score.probability(finite_or_zero(peak));
      decay[r] = fast_exp(largest[r] - finite_or_zero(peak));
      total[r] = total[r] * decay[r] + weight;
      weights[r] = weight * score.survival;
      largest[r] = peak;
    }
    out.each_column(v.cols, [&](int i, int) { out.columns[i] *= decay; });
    out.add(weights, v, start);
  });

  total = total.map([](A share) { return reduce_lanes<Sum>(share); });
  out.write(Rows::of_queries(p.out, tile, tile.head), tile.first, total.map([](A t) { return t == 0 ? 0 : 1 / t; }));
  A* lse = static_cast<A*>(p.lse) + p.lse_offset(tile, tile.head) + tile.first;
  if (threadIdx.x == 0) store(lse, largest + total.map([](A t) { return log(t); }), tile.mask.queries - tile.first);
}

// Also leaves each query's delta for the key kernel. If neither grad_q nor grad_bias is wanted, that is all it does.
template <typename T>
__global__ void __launch_bounds__(kWarpsPerBlock* kWarpSize, 2)
    simt_query_gradient_kernel(const __grid_constant__ BackwardParams p, const Tiling tiling) {
  using A = Accumulator<T>;
  using Values = PerRow<T>;
  using Rows = HeadRows<T>;
  Tile tile;
  if (!find_rows<Side::queries>(p, tiling, tile)) return;
  const auto of_queries = [&](const Heads& tensor) { return Rows::of_queries(tensor, tile, tile.head); };
  const auto of_keys = [&](const Heads& tensor) {
    return Rows::of_keys(tensor, tile, tile.head / p.group, tile.mask.keys);
  };
  const Rows q = of_queries(p.q), out = of_queries(p.out), grad_out = of_queries(p.grad_out), k = of_keys(p.k),
             v = of_keys(p.v);

  const auto per_query = [&](const void* values) {
    return load<kRows>(static_cast<const A*>(values) + p.lse_offset(tile, tile.head) + tile.first,
                       tile.mask.queries - tile.first);
  };
  const Values lse = per_query(p.lse);
  // The same sum, in the same order, as dO V^T below: where a query sees one key, they cancel exactly.
  Values delta = Values::from([&](int r) { return grad_out.dots(tile.first, out[tile.first + r])[r]; });
  if (p.grad_lse) {
    const Values grad_lse = per_query(p.grad_lse);
    delta -= Values::from([&](int r) { return lse[r] == -kInfinity<A> ? 0 : grad_lse[r]; });
  }
  if (threadIdx.x == 0)
    store(static_cast<A*>(p.row_delta) + p.padded_offset(tile, tile.head) + tile.first, delta, kRows);
  if (!p.grad_q.data && !p.grad_bias.data) return;

  RowTotals<T> grad_q;
  each_key_block(tile, [&](int start) FASTOPS_INLINE {
    const int key = start + threadIdx.x;
    const Values dots = q.dots(tile.first, k[key]), grads = grad_out.dots(tile.first, v[key]);
    const Values weights = Values::from([&](int r) FASTOPS_INLINE {
      const Score<T> score(p, tile, tile.head, tile.first + r, key, dots[r]);
      const A grad_logit = score.probability(lse[r]) * (grads[r] * score.survival - delta[r]);
      if (p.grad_bias.data && score.logit != -kInfinity<A>)
        atomicAdd(static_cast<A*>(p.grad_bias.data) + p.grad_bias.offset(tile.batch, tile.head, tile.first + r, key),
                  grad_logit);
      return grad_logit * score.slope;
    });
    if (p.grad_q.data) grad_q.add(weights, k, start);
  });
  if (p.grad_q.data) grad_q.write(of_queries(p.grad_q), tile.first, Values::filled(p.exact.scale));
}

template <typename T>
__global__ void __launch_bounds__(kWarpsPerBlock* kWarpSize, 2)
    simt_key_gradient_kernel(const __grid_constant__ BackwardParams p, const Tiling tiling) {
  using A = Accumulator<T>;
  using Values = PerRow<T>;
  using Rows = HeadRows<T>;
  Tile tile;
  if (!find_rows<Side::keys>(p, tiling, tile)) return;
  const Mask& mask = tile.mask;
  const Rows k = Rows::of_keys(p.k, tile, tile.head, mask.keys), v = Rows::of_keys(p.v, tile, tile.head, mask.keys);
  const int query_end = mask.keeps_any(tile.first, kRows) ? mask.query_end(tile.first, kRows) : 0;

  RowTotals<T> grad_k, grad_v;
  for (int head = tile.head * p.group; head < (tile.head + 1) * p.group; ++head) {
    const Rows q = Rows::of_queries(p.q, tile, head), grad_out = Rows::of_queries(p.grad_out, tile, head);
    const A* lse = static_cast<const A*>(p.lse) + p.lse_offset(tile, head);
    const A* delta = static_cast<const A*>(p.row_delta) + p.padded_offset(tile, head);
    for (int start = mask.query_begin(tile.first); start < query_end; start += kWarpSize) {
      const int query = smaller(start + static_cast<int>(threadIdx.x), mask.queries - 1);
      Values weights = k.dots(tile.first, q[query]), grads = v.dots(tile.first, grad_out[query]);
      FASTOPS_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Score<T> score(p, tile, head, query, tile.first + r, weights[r]);
        const A probability = score.probability(lse[query]);
        grads[r] = probability * (grads[r] * score.survival - delta[query]) * score.slope;
        weights[r] = probability * score.survival;
      }
      grad_v.add(weights, grad_out, start);
      grad_k.add(grads, q, start);
    }
  }
  grad_k.write(Rows::of_keys(p.grad_k, tile, tile.head, tile.stored_keys), tile.first, Values::filled(p.exact.scale));
  grad_v.write(Rows::of_keys(p.grad_v, tile, tile.head, tile.stored_keys), tile.first, Values::filled(1));
}

template <typename Kernel, typename KernelParams>
void launch_over_rows(Kernel* kernel, const Gpu& gpu, const KernelParams& p, Side side) {
  // With no sections, a block's warps take neighbouring rows of one head, and share its operands in L1.
  const Tiling tiling(p.sequences, side, kRows, side == Side::keys ? p.kv_heads : p.heads, 0);
  launch(kernel, gpu,
         {.blocks = ceil_div(tiling.items, kWarpsPerBlock), .threads = kWarpSize, .thread_rows = kWarpsPerBlock}, p,
         tiling);
}

void forward_simt(const Gpu& gpu, const Params& p) {
  with_float_type(p.dtype, [&]<typename T>(T) { launch_over_rows(simt_forward_kernel<T>, gpu, p, Side::queries); });
}

void backward_simt(const Gpu& gpu, const BackwardParams& p) {
  with_float_type(p.dtype, [&]<typename T>(T) {
    launch_over_rows(simt_query_gradient_kernel<T>, gpu, p, Side::queries);
    if (p.grad_k.data) launch_over_rows(simt_key_gradient_kernel<T>, gpu, p, Side::keys);
  });
}

}  // namespace fastops::attention
