// FlashAttention-2 forward on mma.sync.
//
// A block owns 128 queries, 32 to a warp, and streams the keys in tiles. A running maximum and sum let each tile's
// probabilities go straight from registers into the second product. K and V are double-buffered. Bound by the tensor
// cores: 4 * queries * keys * head size operations.
#include "attention/sm80.cuh"

namespace fastops::attention {

constexpr int kStrips = 2, kWarpQueries = 16 * kStrips, kQueries = kWarps * kWarpQueries;

template <typename T, int kHead>
struct ForwardShared {
  static constexpr int kKeys = kHead == 128 ? 32 : 64;  // as many as the registers hold without spilling
  SharedTile<T, kQueries, kHead> q;
  SharedTile<T, kKeys, kHead> k[2], v[2];
};

struct OnlineSoftmax {
  float largest[kStrips][2] = {{-kInfinity<float>, -kInfinity<float>}, {-kInfinity<float>, -kInfinity<float>}};
  float total[kStrips][2] = {};  // this thread's share: lanes are added up only at the end

  // Turns scores into unnormalised probabilities, and moves `out` to the new maximum.
  template <typename Scores, typename Out>
  FASTOPS_DEVICE void step(Scores& scores, Out& out, float scale_log2) {
    float peak[kStrips][2], shift[kStrips][2], decay[kStrips][2];
    each_row([&](int s, int h) { peak[s][h] = largest[s][h]; });
    scores.each([&](int s, int i) { peak[s][half_of(i)] = fmaxf(peak[s][half_of(i)], scores.values[s][i]); });
    each_row([&](int s, int h) {
      peak[s][h] = reduce_lanes<Max>(peak[s][h], 4);
      shift[s][h] = finite_or_zero(peak[s][h]) * scale_log2;
      decay[s][h] = ptx::exp2_approx((largest[s][h] - finite_or_zero(peak[s][h])) * scale_log2);
      largest[s][h] = peak[s][h];
      total[s][h] *= decay[s][h];
    });
    scores.each([&](int s, int i) {
      scores.values[s][i] = ptx::exp2_approx(scores.values[s][i] * scale_log2 - shift[s][half_of(i)]);
      total[s][half_of(i)] += scores.values[s][i];
    });
    out.each([&](int s, int i) { out.values[s][i] *= decay[s][half_of(i)]; });
  }

  template <typename Visit>
  static FASTOPS_DEVICE void each_row(Visit&& visit) {
    FASTOPS_UNROLL
    for (int row = 0; row < 2 * kStrips; ++row) visit(row / 2, row % 2);
  }
};

template <typename T, int kHead>
__global__ void __launch_bounds__(kThreads, 2) sm80_forward_kernel(const __grid_constant__ Params p) {
  if constexpr (ptx::kHasSm80 && is_half<T>) {
    auto& shared = *dynamic_shared<ForwardShared<T, kHead>>();
    constexpr int kKeys = ForwardShared<T, kHead>::kKeys;
    const Mask& mask = p.mask;
    const int tiles = ceil_div(mask.queries, kQueries);
    const BlockPlace at(p.heads, tiles);
    const int kv_head = at.head / p.group(), first = (tiles - 1 - at.rank) * kQueries;
    const int warp_row = warp_index() * kWarpQueries, warp_first = first + warp_row;
    const int key_end = mask.key_end(first + kQueries - 1);

    const auto fetch_keys = [&](int buffer, int key) {
      fetch(shared.k[buffer], p, p.k, at.batch, kv_head, key, mask.keys);
      fetch(shared.v[buffer], p, p.v, at.batch, kv_head, key, mask.keys);
      ptx::commit_copies();
    };
    if (key_end > 0) {
      fetch(shared.q, p, p.q, at.batch, at.head, first, mask.queries);
      fetch_keys(0, 0);
    }
    Strips<kStrips, kHead> out;
    OnlineSoftmax softmax;
    for (int key = 0, buffer = 0; key < key_end; key += kKeys, buffer ^= 1) {
      ptx::await_copies<0>();
      __syncthreads();
      if (key + kKeys < key_end) fetch_keys(buffer ^ 1, key + kKeys);
      if (!mask.allows(warp_first + kWarpQueries - 1, key)) continue;

      Strips<kStrips, kKeys> scores;
      scores.add_dots(shared.q, warp_row, shared.k[buffer]);
      if (!mask.allows(warp_first, key + kKeys - 1)) {
        scores.each([&](int s, int i) {
          if (!mask.allows(warp_first + 16 * s + accumulator_row(i), key + accumulator_col(i))) scores.values[s][i] = -kInfinity<float>;
        });
      }
      softmax.step(scores, out, p.scale_log2);
      out.add_weighted_rows(scores, shared.v[buffer]);
    }

    float* lse = static_cast<float*>(p.lse) + (int64_t{at.batch} * p.heads + at.head) * mask.queries;
    float normaliser[kStrips][2];
    softmax.each_row([&](int s, int h) {
      const float total = reduce_lanes<Sum>(softmax.total[s][h], 4);
      normaliser[s][h] = total == 0 ? 0 : fast_reciprocal(total);
      const int query = warp_first + 16 * s + accumulator_row(2 * h);
      if (threadIdx.x % 4 == 0 && query < mask.queries) lse[query] = softmax.largest[s][h] * float(p.scale) + logf(total);
    });
    out.each([&](int s, int i) { out.values[s][i] *= normaliser[s][half_of(i)]; });
    out.write(shared.q, p.out.at<T>(at.batch, warp_first, at.head), p.out.row_stride, mask.queries - warp_first, p.head_size);
  }
}

void forward_sm80(const Gpu& gpu, const Params& p) {
  with_instantiation(p, [&]<typename T, int kHead>(T, Constant<kHead>) {
    launch(sm80_forward_kernel<T, kHead>, gpu,
           {.blocks = p.batch * p.heads * ceil_div(p.mask.queries, kQueries), .threads = kThreads, .shared_bytes = sizeof(ForwardShared<T, kHead>)}, p);
  });
}

}  // namespace fastops::attention
