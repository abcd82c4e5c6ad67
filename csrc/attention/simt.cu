// Attention without tensor cores: float64, odd head sizes, the widest floats, older GPUs. The mathematics and the split
// of backward are those of the sm80 path.
//
// A warp owns four rows, and takes the other side's rows 32 at a time. For the dot products a lane takes one of those
// rows; for the weighted sums it takes columns. Bound by the L1 cache, through which all operands come.
#include "attention/dropout.cuh"
#include "attention/row_sum.cuh"
#include "common/memory.cuh"
#include "common/reduce.cuh"
#include "common/runtime/launch.cuh"

namespace fastops::attention {

constexpr int kRows = kTightPadding, kWarpsPerBlock = 4;
// The registers hold this many columns of a result. Wider heads take several blocks, each of which forms the scores.
constexpr int kColsPerBlock = 256;

constexpr int blocks_per_tile(const Params& p) { return ceil_div(p.head_size(), kColsPerBlock); }
FASTOPS_DEVICE int first_col(const Params& p) { return blockIdx.x % blocks_per_tile(p) * kColsPerBlock; }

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

  FASTOPS_DEVICE HeadRows from_column(int col) const { return {data + col, stride, rows, cols - col}; }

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
  PerRow<T> columns[kColsPerBlock / kWarpSize] = {};

  template <typename Visit>
  static FASTOPS_DEVICE void each_column(int cols, Visit&& visit) {
    FASTOPS_UNROLL
    for (int i = 0; i < kColsPerBlock / kWarpSize; ++i) {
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
  A logit = -kInfinity<A>, derivative = 1;
  A survival = 1;  // what dropout multiplies its probability by

  FASTOPS_DEVICE Score(const Params& p, const Sequence& s, int head, int query, int key, A dot) {
    if (query >= s.mask.queries || !s.mask.allows(query, key)) return;
    logit = fma(dot, A(p.exact.scale), A(0));  // Rounded here, whatever follows.
    if (p.exact.cap > 0) {
      const A ratio = tanh(dot * A(p.exact.scale_over_cap));
      logit = fma(A(p.exact.cap), ratio, A(0)), derivative = 1 - ratio * ratio;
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

  FASTOPS_DEVICE A probability(SplitLse<A> lse) const {
    return logit == -kInfinity<A> ? 0 : fast_exp(lse.subtracted_from(logit));
  }
};

template <Side kSide>
FASTOPS_DEVICE bool find_rows(const Params& p, const Tiling& tiling, Tile& tile) {
  const uint32_t item = blockIdx.x / blocks_per_tile(p) * kWarpsPerBlock + threadIdx.y;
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
  const Rows q = Rows::of_queries(p.q, tile, tile.head), k = of_keys(p.k), v = of_keys(p.v).from_column(first_col(p));

  RowTotals<T> out;
  Values largest = Values::filled(-kInfinity<A>), total = {};
  each_key_block(tile, [&](int start) FASTOPS_INLINE {
    const int key = start + threadIdx.x;
    Values weights = q.dots(tile.first, k[key]), decay;
    FASTOPS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Score<T> score(p, tile, tile.head, tile.first + r, key, weights[r]);
      const A peak = fmax(largest[r], reduce_lanes<Max>(score.logit));
      const A weight = fast_exp(score.logit - finite_or_zero(peak));
      decay[r] = fast_exp(largest[r] - finite_or_zero(peak));
      total[r] = total[r] * decay[r] + weight;
      weights[r] = weight * score.survival;
      largest[r] = peak;
    }
    out.each_column(v.cols, [&](int i, int) { out.columns[i] *= decay; });
    out.add(weights, v, start);
  });

  Values lse;
  const Values factors = Values::from([&](int r) {
    RowSum<A> sum{largest[r], reduce_lanes<Sum>(total[r])};
    const A decay = p.sinks ? sum.add_sink(sink_of<A>(p, tile.head)) : 1;
    lse[r] = sum.lse();
    return sum.total == 0 ? 0 : decay / sum.total;
  });
  out.write(Rows::of_queries(p.out, tile, tile.head).from_column(first_col(p)), tile.first, factors);
  if (threadIdx.x == 0 && first_col(p) == 0)
    store(static_cast<A*>(p.lse) + p.lse_offset(tile, tile.head) + tile.first, lse, tile.mask.queries - tile.first);
}

template <typename T, typename A>
FASTOPS_DEVICE SplitLse<A> split_lse(const Params& p, const Tile& tile, int row, A lse, const HeadRows<T>& q,
                                     const HeadRows<T>& k) {
  if (!is_distant<T>(lse)) return {0, lse};
  RowSum<A> sum{-kInfinity<A>, 0};
  each_key_block(tile, [&](int start) FASTOPS_INLINE {
    const int key = start + threadIdx.x;
    const A logit = Score<T>(p, tile, tile.head, tile.first + row, key, q.dots(tile.first, k[key])[row]).logit;
    const A peak = fmax(sum.peak, reduce_lanes<Max>(logit));
    sum = {peak, sum.total_from(finite_or_zero(peak)) + fast_exp(logit - finite_or_zero(peak))};
  });
  sum.total = reduce_lanes<Sum>(sum.total);
  sum.add_sink(sink_of<A>(p, tile.head));
  return {sum.peak, log(sum.total)};
}

// Also leaves each query's terms for the key kernel. If neither grad_q nor grad_bias is wanted, that is all it does.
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
  SplitLse<A> split[kRows];
  each_index<kRows>([&](int r) FASTOPS_INLINE { split[r] = split_lse(p, tile, r, lse[r], q, k); });

  // Calls visit(row, score, the gradient of its logit) for this lane's key, and returns what that does.
  const auto differentiate = [&](int key, auto&& visit) FASTOPS_INLINE {
    const Values dots = q.dots(tile.first, k[key]), grads = grad_out.dots(tile.first, v[key]);
    return Values::from([&](int r) FASTOPS_INLINE {
      const Score<T> score(p, tile, tile.head, tile.first + r, key, dots[r]);
      return visit(r, score, score.probability(split[r]) * (grads[r] * score.survival - delta[r]));
    });
  };
  if (std::is_same_v<T, f16> &&
      drifts(p.dtype, tile.mask.key_end(tile.first, kRows) - tile.mask.key_begin(tile.first))) {
    Values sums = {};
    each_key_block(tile, [&](int start) FASTOPS_INLINE {
      sums += differentiate(start + threadIdx.x, [](int, const Score<T>&, A grad_logit) { return grad_logit; });
    });
    delta = Values::from([&](int r) {
      const int query = smaller(tile.first + r, tile.mask.queries - 1);
      return corrected_delta(p, tile, query, delta[r], reduce_lanes<Sum>(sums[r]));
    });
  }
  const int col = first_col(p);
  if (threadIdx.x == 0 && col == 0) {
    const int64_t padded = p.padded_offset(tile, tile.head) + tile.first;
    store(static_cast<A*>(p.row_delta) + padded, delta, kRows);
    each_index<kRows>([&](int r) { static_cast<SplitLse<A>*>(p.split_lse)[padded + r] = split[r]; });
  }
  if (!p.grad_q.data && !p.grad_bias.data) return;

  RowTotals<T> grad_q;
  each_key_block(tile, [&](int start) FASTOPS_INLINE {
    const int key = start + threadIdx.x;
    const Values weights = differentiate(key, [&](int r, const Score<T>& score, A grad_logit) FASTOPS_INLINE {
      if (const Dense& sums = p.grad_bias; sums.data && col == 0 && score.logit != -kInfinity<A>) {
        const int64_t place = sums.offset(tile.batch, tile.head, tile.first + r, key);
        if (!is_half<T> && sums.element_bytes == sizeof(double))
          atomicAdd(static_cast<double*>(sums.data) + place, double{grad_logit});
        else
          atomicAdd(static_cast<A*>(sums.data) + place, grad_logit);
      }
      return grad_logit * score.derivative;
    });
    if (p.grad_q.data) grad_q.add(weights, k.from_column(col), start);
  });
  if (p.grad_q.data) grad_q.write(of_queries(p.grad_q).from_column(col), tile.first, Values::filled(p.exact.scale));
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

  const int col = first_col(p);
  RowTotals<T> grad_k, grad_v;
  for (int head = tile.head * p.group; head < (tile.head + 1) * p.group; ++head) {
    const Rows q = Rows::of_queries(p.q, tile, head), grad_out = Rows::of_queries(p.grad_out, tile, head);
    const auto* lse = static_cast<const SplitLse<A>*>(p.split_lse) + p.padded_offset(tile, head);
    const A* delta = static_cast<const A*>(p.row_delta) + p.padded_offset(tile, head);
    for (int start = mask.query_begin(tile.first); start < query_end; start += kWarpSize) {
      const int query = smaller(start + static_cast<int>(threadIdx.x), mask.queries - 1);
      Values weights = k.dots(tile.first, q[query]), grads = v.dots(tile.first, grad_out[query]);
      FASTOPS_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Score<T> score(p, tile, head, query, tile.first + r, weights[r]);
        const A probability = score.probability(lse[query]);
        grads[r] = probability * (grads[r] * score.survival - delta[query]) * score.derivative;
        weights[r] = probability * score.survival;
      }
      grad_v.add(weights, grad_out.from_column(col), start);
      grad_k.add(grads, q.from_column(col), start);
    }
  }
  grad_k.write(Rows::of_keys(p.grad_k, tile, tile.head, tile.stored_keys).from_column(col), tile.first,
               Values::filled(p.exact.scale));
  grad_v.write(Rows::of_keys(p.grad_v, tile, tile.head, tile.stored_keys).from_column(col), tile.first,
               Values::filled(1));
}

template <typename Kernel, typename KernelParams>
void launch_over_rows(Kernel* kernel, const Gpu& gpu, const KernelParams& p, Side side) {
  // With no sections, a block's warps take neighbouring rows of one head, and share its operands in L1.
  const Tiling tiling(p.sequences, side, kRows, side == Side::keys ? p.kv_heads : p.heads, 0);
  launch(kernel, gpu,
         {.blocks = int64_t{blocks_per_tile(p)} * ceil_div(tiling.items, kWarpsPerBlock),
          .threads = kWarpSize,
          .thread_rows = kWarpsPerBlock},
         p, tiling);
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
