// FlashAttention-2 backward on mma.sync. With P = exp(scale * Q K^T - lse) and delta = rowsum(dO * O):
//   dS = P * (dO V^T - delta),  dQ = scale * dS K,  dK = scale * dS^T Q,  dV = P^T dO
//
// One kernel owns queries and streams keys, for dQ. A second owns keys and streams queries, for dK and dV; it forms the
// transposed scores, so that they too go from registers into the next product. Forming P twice costs seven products
// instead of five, and buys a deterministic result with no atomics and no float32 buffer.
#include "attention/sm80.cuh"

namespace fastops::attention {

// A block keeps two tiles of its own rows, and double-buffers two tiles of the other side's.
template <typename T, int kHead, int kStripsOfWarp, int kStreamedRows>
struct BackwardShared {
  static constexpr int kStrips = kStripsOfWarp, kWarpRows = 16 * kStrips, kOwned = kWarps * kWarpRows,
                       kStreamed = kStreamedRows;
  SharedTile<T, kOwned, kHead> owned[2];
  SharedTile<T, kStreamed, kHead> streamed[2][2];
  alignas(16) float row_terms[4 * 64];  // for the owned queries, or for two tiles of streamed ones
};

// The sizes fill the registers without spilling.
template <typename T, int kHead>
using QueryShared = BackwardShared<T, kHead, 2, kHead == 128 ? 32 : 64>;
template <typename T, int kHead>
using KeyShared = BackwardShared<T, kHead, kHead == 128 ? 1 : 2, kHead == 32 ? 64 : 32>;

// Returns lse in base 2, and delta, for one query that four lanes share. A query that is padding, or sees no key, gets
// an infinite lse, and so zero probabilities.
template <typename T, int kHead>
FASTOPS_DEVICE Vec<float, 2> row_terms_of(const BackwardParams& p, const BlockPlace& at, int query) {
  const bool exists = query < p.mask.queries;
  const T *out = p.out.at<T>(at.batch, query, at.head), *grad_out = p.grad_out.at<T>(at.batch, query, at.head);
  Packed<T, 8> left[kHead / 32] = {}, right[kHead / 32] = {};
  FASTOPS_UNROLL
  for (int i = 0; i < kHead / 32; ++i) {
    const int col = 32 * i + threadIdx.x % 4 * 8;
    if (exists && col < p.head_size) left[i] = load_aligned<8>(out + col), right[i] = load_aligned<8>(grad_out + col);
  }
  const int64_t head = int64_t{at.batch} * p.heads + at.head;
  const float lse = exists ? static_cast<const float*>(p.lse)[head * p.mask.queries + query] : -kInfinity<float>;
  float delta = 0;
  FASTOPS_UNROLL
  for (int i = 0; i < kHead / 32; ++i) delta += (left[i].unpack() * right[i].unpack()).sum();
  return {lse == -kInfinity<float> ? kInfinity<float> : lse * float(kLog2e), delta};
}

template <typename T, int kHead>
__global__ void __launch_bounds__(kThreads, 2) sm80_query_gradient_kernel(const __grid_constant__ BackwardParams p) {
  if constexpr (ptx::kHasSm80 && is_half<T>) {
    using Shared = QueryShared<T, kHead>;
    constexpr int kStrips = Shared::kStrips, kKeys = Shared::kStreamed;
    auto& shared = *dynamic_shared<Shared>();
    const Mask& mask = p.mask;
    const int tiles = ceil_div(mask.queries, Shared::kOwned);
    const BlockPlace at(p.heads, tiles);
    const int kv_head = at.head / p.group(), first = (tiles - 1 - at.rank) * Shared::kOwned;
    const int warp_row = warp_index() * Shared::kWarpRows, warp_first = first + warp_row;
    const int key_end = p.grad_q.data ? mask.key_end(first + Shared::kOwned - 1) : 0;

    const auto fetch_keys = [&](int key) {
      fetch(shared.streamed[key / kKeys % 2][0], p, p.k, at.batch, kv_head, key, mask.keys);
      fetch(shared.streamed[key / kKeys % 2][1], p, p.v, at.batch, kv_head, key, mask.keys);
      ptx::commit_copies();
    };
    if (key_end > 0) {
      fetch(shared.owned[0], p, p.q, at.batch, at.head, first, mask.queries);
      fetch(shared.owned[1], p, p.grad_out, at.batch, at.head, first, mask.queries);
      fetch_keys(0);
    }

    Vec<float, 2> terms[2 * kStrips];
    FASTOPS_UNROLL
    for (int r = 0; r < 2 * kStrips; ++r) terms[r] = row_terms_of<T, kHead>(p, at, warp_first + 8 * r + accumulator_row(0));
    float* saved = static_cast<float*>(p.row_terms) + 2 * ((int64_t{at.batch} * p.heads + at.head) * p.padded_queries() + warp_first);
    float* kept = shared.row_terms + 2 * (warp_row + accumulator_row(0));
    FASTOPS_UNROLL
    for (int r = 0; r < 2 * kStrips; ++r) {
      terms[r][1] = reduce_lanes<Sum>(terms[r][1], 4);
      if (threadIdx.x % 4 > 0) continue;
      store_aligned(saved + 2 * (8 * r + accumulator_row(0)), pack<float>(terms[r]));
      store_aligned(kept + 16 * r, pack<float>(terms[r]));
    }
    if (!p.grad_q.data) return;

    Strips<kStrips, kHead> grad_q;
    for (int key = 0; key < key_end; key += kKeys) {
      ptx::await_copies<0>();
      __syncthreads();
      if (key + kKeys < key_end) fetch_keys(key + kKeys);
      if (!mask.allows(warp_first + Shared::kWarpRows - 1, key)) continue;
      const auto &k = shared.streamed[key / kKeys % 2][0], &v = shared.streamed[key / kKeys % 2][1];

      Strips<kStrips, kKeys> scores, grads;
      scores.add_dots(shared.owned[0], warp_row, k);
      if (!mask.allows(warp_first, key + kKeys - 1)) {
        scores.each([&](int s, int i) {
          if (!mask.allows(warp_first + 16 * s + accumulator_row(i), key + accumulator_col(i))) scores.values[s][i] = -kInfinity<float>;
        });
      }
      grads.add_dots(shared.owned[1], warp_row, v);
      grads.each([&](int s, int i) {
        const auto row = load_aligned<2>(kept + 16 * (2 * s + half_of(i))).unpack();
        grads.values[s][i] = ptx::exp2_approx(scores.values[s][i] * p.scale_log2 - row[0]) * (grads.values[s][i] - row[1]);
      });
      grad_q.add_weighted_rows(grads, k);
    }
    grad_q.each([&](int s, int i) { grad_q.values[s][i] *= float(p.scale); });
    grad_q.write(shared.owned[0], p.grad_q.at<T>(at.batch, warp_first, at.head), p.grad_q.row_stride, mask.queries - warp_first, p.head_size);
  }
}

template <typename T, int kHead>
__global__ void __launch_bounds__(kThreads, 2) sm80_key_gradient_kernel(const __grid_constant__ BackwardParams p) {
  if constexpr (ptx::kHasSm80 && is_half<T>) {
    using Shared = KeyShared<T, kHead>;
    constexpr int kStrips = Shared::kStrips, kQueries = Shared::kStreamed;
    auto& shared = *dynamic_shared<Shared>();
    const Mask& mask = p.mask;
    const BlockPlace at(p.kv_heads, ceil_div(mask.keys, Shared::kOwned));
    const int first = at.rank * Shared::kOwned, warp_row = warp_index() * Shared::kWarpRows, warp_first = first + warp_row;
    const int query_begin = mask.first_query(first) / kQueries * kQueries, head_end = (at.head + 1) * p.group();

    const auto fetch_queries = [&](int buffer, int head, int query) {
      fetch(shared.streamed[buffer][0], p, p.q, at.batch, head, query, mask.queries);
      fetch(shared.streamed[buffer][1], p, p.grad_out, at.batch, head, query, mask.queries);
      const float* terms = static_cast<const float*>(p.row_terms) + 2 * ((int64_t{at.batch} * p.heads + head) * p.padded_queries() + query);
      if (threadIdx.x < kQueries / 2) ptx::copy_async(ptx::shared_address(shared.row_terms + 2 * kQueries * buffer + 4 * threadIdx.x), terms + 4 * threadIdx.x, 16);
      ptx::commit_copies();
    };
    // The block walks every query head of its group, so no other block adds to its rows.
    int head = query_begin < mask.queries ? at.head * p.group() : head_end, next_query = query_begin;
    if (head < head_end) {
      fetch(shared.owned[0], p, p.k, at.batch, at.head, first, mask.keys);
      fetch(shared.owned[1], p, p.v, at.batch, at.head, first, mask.keys);
      fetch_queries(0, head, next_query);
    }

    Strips<kStrips, kHead> grad_k, grad_v;
    for (int buffer = 0; head < head_end; buffer ^= 1) {
      const int query = next_query;
      next_query += kQueries;
      if (next_query >= mask.queries) next_query = query_begin, ++head;
      ptx::await_copies<0>();
      __syncthreads();
      if (head < head_end) fetch_queries(buffer ^ 1, head, next_query);
      if (!mask.allows(query + kQueries - 1, warp_first)) continue;
      const auto &q = shared.streamed[buffer][0], &grad_out = shared.streamed[buffer][1];

      Strips<kStrips, kQueries> scores, grads;
      scores.add_dots(shared.owned[0], warp_row, q);
      if (!mask.allows(query, warp_first + Shared::kWarpRows - 1)) {
        scores.each([&](int s, int i) {
          if (!mask.allows(query + accumulator_col(i), warp_first + 16 * s + accumulator_row(i))) scores.values[s][i] = -kInfinity<float>;
        });
      }
      grads.add_dots(shared.owned[1], warp_row, grad_out);
      FASTOPS_UNROLL
      for (int group = 0; group < kQueries / 2; group += 4) {
        const auto terms = load_aligned<4>(shared.row_terms + 2 * kQueries * buffer + 2 * accumulator_col(group)).unpack();
        FASTOPS_UNROLL
        for (int j = 0; j < 4 * kStrips; ++j) {
          float &score = scores.values[j / 4][group + j % 4], &grad = grads.values[j / 4][group + j % 4];
          score = ptx::exp2_approx(score * p.scale_log2 - terms[j % 2 * 2]);
          grad = score * (grad - terms[j % 2 * 2 + 1]);
        }
      }
      grad_v.add_weighted_rows(scores, grad_out);
      grad_k.add_weighted_rows(grads, q);
    }
    grad_k.each([&](int s, int i) { grad_k.values[s][i] *= float(p.scale); });
    grad_k.write(shared.owned[0], p.grad_k.at<T>(at.batch, warp_first, at.head), p.grad_k.row_stride, mask.keys - warp_first, p.head_size);
    grad_v.write(shared.owned[1], p.grad_v.at<T>(at.batch, warp_first, at.head), p.grad_v.row_stride, mask.keys - warp_first, p.head_size);
  }
}

void backward_sm80(const Gpu& gpu, const BackwardParams& p) {
  with_instantiation(p, [&]<typename T, int kHead>(T, Constant<kHead>) {
    using ForQueries = QueryShared<T, kHead>;
    using ForKeys = KeyShared<T, kHead>;
    launch(sm80_query_gradient_kernel<T, kHead>, gpu,
           {.blocks = p.batch * p.heads * ceil_div(p.mask.queries, ForQueries::kOwned), .threads = kThreads, .shared_bytes = sizeof(ForQueries)}, p);
    if (!p.grad_k.data) return;
    launch(sm80_key_gradient_kernel<T, kHead>, gpu,
           {.blocks = p.batch * p.kv_heads * ceil_div(p.mask.keys, ForKeys::kOwned), .threads = kThreads, .shared_bytes = sizeof(ForKeys)}, p);
  });
}

}  // namespace fastops::attention
