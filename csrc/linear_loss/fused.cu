// The fused path: grad_logits straight from the product, with no pass over the logits.
//
// Softmax needs no maximum here. bfloat16 has the exponent range of float32, so exp(z - reference) is as accurate for
// any reference that is not far below the maximum, and the target's logit, which one dot product gives in advance, is
// below it by less than the token's loss. What is left of the normalisation is a factor for each row. If some token's
// loss is so large that its exponentials could overflow, it takes its maximum instead and the product runs again.
//
// The kernels here work on a few values for each token, one warp each.
#include "common/reduce.cuh"
#include "common/runtime/launch.cuh"
#include "linear_loss/exponentials.h"
#include "linear_loss/token.cuh"

namespace fastops::linear_loss {

constexpr int kTokensPerBlock = 8;
// About 2^64, which leaves as much range for sums over the vocabulary, and for the row's factor times a gradient.
constexpr float kLargestExponent = 44;

struct Scratch {
  TileTotals* totals;    // [tokens][tiles]
  TileMoments* moments;  // likewise, with statistics
  float* z_targets;
  int* runs_again;
  int64_t tiles;
};

FASTOPS_DEVICE int64_t token_of_this_warp() { return int64_t{blockIdx.x} * kTokensPerBlock + threadIdx.y; }

FASTOPS_DEVICE Summary<float>& summary_of(const Block& block, int64_t token) {
  return block.summaries.as<Summary<float>>()[token];
}

template <typename Op, typename Tile>
FASTOPS_DEVICE float reduce_tiles(const Tile* tiles, int64_t count, float Tile::* field) {
  float total = Op::template identity<float>;
#pragma unroll 4
  for (int64_t tile = threadIdx.x; tile < count; tile += kWarpSize) total = Op{}(total, tiles[tile].*field);
  return reduce_lanes<Op>(total);
}

template <typename Op>
FASTOPS_DEVICE float reduce_tiles(const Scratch& scratch, int64_t token, float TileTotals::* field) {
  return reduce_tiles<Op>(scratch.totals + token * scratch.tiles, scratch.tiles, field);
}

__global__ void target_logit_kernel(const __grid_constant__ Block block, const __grid_constant__ gemm::Problem product,
                                    Scratch scratch) {
  const int64_t token = token_of_this_warp();
  ptx::await_previous_kernel();
  if (token >= block.tokens) return;
  const int64_t target = read_index(block.target, token);
  float z = ignored_token<float>().summary.reference;
  if (target != block.options.ignore_index) {
    check_index(target, block.classes);
    float dot = 0;
#pragma unroll 2
    for (int k = 8 * threadIdx.x; k < product.k; k += 8 * kWarpSize) {
      const auto piece = [&](const gemm::Operand& matrix, int64_t row) {
        const bf16* start = static_cast<const bf16*>(matrix.data) + row * matrix.outer_stride + k * matrix.k_stride;
        return load<8>(start, product.k - k, matrix.k_stride);
      };
      dot += (piece(product.a, token) * piece(product.b, target)).sum();
    }
    const Buffer bias = product.epilogue.bias.buffer();
    z = SoftCap<float>(block.options.softcap)(float(block.options.scale) *
                                              (reduce_lanes<Sum>(dot) + (bias ? read<float>(bias, target) : 0)));
  }
  if (threadIdx.x > 0) return;
  summary_of(block, token).reference = scratch.z_targets[token] = z;
  if (token == 0) *scratch.runs_again = false;
}

__global__ void guard_overflow_kernel(const __grid_constant__ Block block, Scratch scratch) {
  const int64_t token = token_of_this_warp();
  ptx::await_previous_kernel();
  if (token >= block.tokens) return;
  const float largest = reduce_tiles<Max>(scratch, token, &TileTotals::largest);
  if (threadIdx.x == 0 && largest - scratch.z_targets[token] > kLargestExponent) {
    summary_of(block, token).reference = largest;
    *scratch.runs_again = true;
  }
}

// Before judge_kernel, which overwrites the summary.
__global__ void statistics_kernel(const __grid_constant__ Block block, Scratch scratch) {
  const int64_t token = token_of_this_warp();
  ptx::await_previous_kernel();
  if (token >= block.tokens) return;
  const int64_t target = read_index(block.target, token);
  Statistics<float> statistics{};
  if (target != block.options.ignore_index) {
    const auto sum = [&](float TileMoments::* field) {
      return reduce_tiles<Sum>(scratch.moments + token * scratch.tiles, scratch.tiles, field);
    };
    const Totals<float> totals{summary_of(block, token).reference, scratch.z_targets[token],
                               reduce_tiles<Sum>(scratch, token, &TileTotals::others)};
    // A tie goes to the earlier class, and within the target's tile to the other.
    const float before =
        reduce_tiles<Max>(scratch.totals + token * scratch.tiles, ceil_div(target, kTileClasses), &TileTotals::largest);
    const float largest = reduce_tiles<Max>(scratch, token, &TileTotals::largest);
    statistics = statistics_of(block, totals,
                               {sum(&TileMoments::weighted), sum(&TileMoments::squares), sum(&TileMoments::logits)},
                               totals.z_target > before && totals.z_target >= largest);
  }
  if (threadIdx.x == 0) block.statistics.as<Statistics<float>>()[token] = statistics;
}

__global__ void judge_kernel(const __grid_constant__ Block block, Scratch scratch) {
  const int64_t token = token_of_this_warp();
  ptx::await_previous_kernel();
  if (token >= block.tokens) return;
  const int64_t target = read_index(block.target, token);
  const float others = reduce_tiles<Sum>(scratch, token, &TileTotals::others);
  if (threadIdx.x > 0) return;
  const Totals<float> totals{summary_of(block, token).reference, scratch.z_targets[token], others};
  const auto [loss, summary] =
      target == block.options.ignore_index ? ignored_token<float>() : judge_token(block, target, totals);
  block.losses.as<float>()[token] = loss;
  summary_of(block, token) = summary;
  if (!block.grad_logits) return;
  block.row_scales.as<float>()[token] = times_upstream(summary.per_power, block.upstream, token);
  if (summary.per_power == 0 || target >= block.kept_classes) return;
  block.grad_logits.as<bf16>()[token * block.stride + target] = narrow<bf16>(summary.grad_target / summary.per_power);
}

// One thread for each token.
__global__ void grad_target_kernel(const __grid_constant__ Block block) {
  const int64_t token = token_of_this_warp() * kWarpSize + threadIdx.x;
  ptx::await_previous_kernel();
  if (token >= block.tokens) return;
  const int64_t col = read_index(block.target, token) - block.first_class;
  if (col < 0 || col >= block.classes) return;
  const float grad = grad_at_target(block, summary_of(block, token), token);
  block.grad_logits.as<bf16>()[token * block.stride + col] = narrow<bf16>(grad);
}

// Each token's totals, moments and target logit, and room for the flag.
int64_t fused_scratch_size(int64_t classes, bool has_statistics) {
  return (has_statistics ? 5 : 2) * ceil_div(classes, kTileClasses) + 2;
}

void from_fused_product(const Gpu& gpu, const Block& block, const gemm::Problem& product, float* memory) {
  const auto warps = [](int64_t count) {
    return LaunchShape{.blocks = ceil_div(count, kTokensPerBlock),
                       .threads = kWarpSize,
                       .thread_rows = kTokensPerBlock,
                       .starts_early = true};
  };
  if (!block.losses) {
    exponentiate_product(gpu, block, product, nullptr, nullptr, nullptr);
    return launch(grad_target_kernel, gpu, warps(ceil_div(block.tokens, kWarpSize)), block);
  }
  const int64_t tiles = ceil_div(block.classes, kTileClasses);
  float* moments = memory + 2 * tiles * block.tokens;
  float* z_targets = moments + (block.statistics ? 3 * tiles * block.tokens : 0);
  const Scratch scratch{reinterpret_cast<TileTotals*>(memory), reinterpret_cast<TileMoments*>(moments), z_targets,
                        reinterpret_cast<int*>(z_targets + block.tokens), tiles};
  launch(target_logit_kernel, gpu, warps(block.tokens), block, product, scratch);
  exponentiate_product(gpu, block, product, scratch.totals, scratch.moments, nullptr);
  launch(guard_overflow_kernel, gpu, warps(block.tokens), block, scratch);
  exponentiate_product(gpu, block, product, scratch.totals, scratch.moments, scratch.runs_again);
  if (block.statistics) launch(statistics_kernel, gpu, warps(block.tokens), block, scratch);
  launch(judge_kernel, gpu, warps(block.tokens), block, scratch);
}

}  // namespace fastops::linear_loss
