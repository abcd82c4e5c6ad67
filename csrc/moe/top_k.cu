// A router's choice of experts, and its gradient. A warp takes a token. Bound by latency.
#include "common/index.cuh"
#include "common/memory.cuh"
#include "common/reduce.cuh"
#include "common/runtime/launch.cuh"
#include "moe/moe.h"

namespace fastops::moe {

constexpr int kThreads = 256, kWarps = kThreads / kWarpSize;

template <typename A>
struct Candidate {
  A score;
  int expert;  // -1 for none, which comes after every other

  // As in torch.topk, NaN is the largest score. Among equals the lower expert wins.
  FASTOPS_DEVICE bool comes_before(const Candidate& other) const {
    if (expert < 0 || other.expert < 0) return expert >= 0;
    const bool is_nan = score != score, other_is_nan = other.score != other.score;
    if (is_nan != other_is_nan) return is_nan;
    return is_nan || score == other.score ? expert < other.expert : score > other.score;
  }
};

// Round j finds the first candidate after that of the round before, so nothing has to remember what was taken.
template <typename A>
__global__ void __launch_bounds__(kThreads, 2) top_k_kernel(TopKParams p) {
  const int64_t token = int64_t{blockIdx.x} * kWarps + threadIdx.y;
  ptx::await_previous_kernel();
  if (token >= p.tokens) return;
  const auto candidate = [&](int expert) {
    return Candidate<A>{read<A>(p.scores, token * p.experts + expert), expert};
  };
  int64_t* ids = p.ids + token * p.k;
  Candidate<A> last;
  A total = 0;
  for (int j = 0; j < p.k; ++j) {
    Candidate<A> best{0, -1};
    for (int expert = threadIdx.x; expert < p.experts; expert += kWarpSize) {
      const Candidate<A> next = candidate(expert);
      if ((j == 0 || last.comes_before(next)) && next.comes_before(best)) best = next;
    }
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      const Candidate<A> other{__shfl_xor_sync(kAllLanes, best.score, distance),
                               __shfl_xor_sync(kAllLanes, best.expert, distance)};
      if (other.comes_before(best)) best = other;
    }
    last = best, total += best.score;
    if (j % kWarpSize == int(threadIdx.x)) ids[j] = best.expert;
  }
  for (int j = threadIdx.x; j < p.k; j += kWarpSize)
    write<A>(p.weights, token * p.k + j, candidate(ids[j]).score / (p.normalizes ? total : 1));
  for (int expert = threadIdx.x; expert < p.experts; expert += kWarpSize)
    write<A>(p.dense, token * p.experts + expert, last.comes_before(candidate(expert)) ? 0 : A(p.mark));
}

template <typename A>
__global__ void __launch_bounds__(kThreads, 2) top_k_backward_kernel(TopKParams p) {
  const int64_t token = int64_t{blockIdx.x} * kWarps + threadIdx.y, scores = token * p.experts, slots = token * p.k;
  ptx::await_previous_kernel();
  if (token >= p.tokens) return;
  A total = 0, dot = 0;
  for (int j = threadIdx.x; j < p.k; j += kWarpSize) {
    check_index(p.ids[slots + j], p.experts);
    const A score = read<A>(p.scores, scores + p.ids[slots + j]);
    total += score, dot += score * read<A>(p.weights, slots + j);
  }
  total = reduce_lanes<Sum>(total), dot = reduce_lanes<Sum>(dot);
  for (int expert = threadIdx.x; expert < p.experts; expert += kWarpSize) write<A>(p.dense, scores + expert, 0);
  __syncwarp();
  for (int j = threadIdx.x; j < p.k; j += kWarpSize) {
    const A grad = read<A>(p.weights, slots + j);
    write<A>(p.dense, scores + p.ids[slots + j], p.normalizes ? (grad - dot / total) / total : grad);
  }
}

static void launch_tokens(const Gpu& gpu, const TopKParams& p, void (*in_float)(TopKParams),
                          void (*in_double)(TopKParams)) {
  launch(p.scores.dtype == DType::f64 ? in_double : in_float, gpu,
         {.blocks = ceil_div(p.tokens, kWarps), .threads = kWarpSize, .thread_rows = kWarps, .starts_early = true}, p);
}

void top_k_forward(const Gpu& gpu, const TopKParams& p) {
  launch_tokens(gpu, p, top_k_kernel<float>, top_k_kernel<double>);
}

void top_k_backward(const Gpu& gpu, const TopKParams& p) {
  launch_tokens(gpu, p, top_k_backward_kernel<float>, top_k_backward_kernel<double>);
}

}  // namespace fastops::moe
