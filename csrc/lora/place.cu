// Sums, scales, casts and pads several small matrices in one launch. A thread writes eight adjacent elements.
//
// Bound by the launch: a layer's adapters are a megabyte or two.
#include "common/memory.cuh"
#include "common/runtime/launch.cuh"
#include "lora/lora.h"

namespace fastops::lora {

constexpr int kThreads = 256, kWidth = 8, kPerLaunch = 8;

struct Placements {
  Placement at[kPerLaunch];
  int64_t first_blocks[kPerLaunch];
  int count = 0;
};

template <typename A>
FASTOPS_DEVICE Vec<A, kWidth> sum_of_shares(const Placement& p, int64_t row, int col) {
  Vec<A, kWidth> sums = {};
  const A* source = p.source.as<A>() + row * p.source_strides[0] + col;
#pragma unroll 8
  for (int share = 0; share < p.shares; ++share) sums += load_aligned<kWidth>(source + share * p.share_stride).unpack();
  return (sums * A(p.scale)).first(p.source_cols - col, 0);
}

template <typename A>
__global__ void __launch_bounds__(kThreads) place_kernel(const __grid_constant__ Placements all) {
  int index = all.count - 1;
  while (all.first_blocks[index] > blockIdx.x) --index;
  const Placement& p = all.at[index];
  const int64_t thread = (blockIdx.x - all.first_blocks[index]) * kThreads + threadIdx.x;
  const int64_t vectors = ceil_div(p.cols, kWidth), row = thread / vectors, source_row = row - p.first_row;
  const int col = (thread - row * vectors) * kWidth;
  ptx::await_previous_kernel();
  if (row >= p.rows) return;
  const auto has_col = [&](int source_col) { return source_col >= 0 && source_col < p.source_cols; };
  Vec<A, kWidth> values = {};
  if (source_row >= 0 && source_row < p.source_rows) {
    if (p.shares == 0) {
      each_index<kWidth>([&](int i) {
        if (const int source_col = col + i - p.first_col; has_col(source_col))
          values[i] =
              A(p.scale) * read<A>(p.source, source_row * p.source_strides[0] + source_col * p.source_strides[1]);
      });
    } else if (has_col(col - p.first_col)) {
      values = sum_of_shares<A>(p, source_row, col - p.first_col);
    }
  }
  with_pointer<A>(p.out, [&](auto* out) { store(out + row * p.out_stride + col, values, p.cols - col); });
}

void place(const Gpu& gpu, std::span<const Placement> placements) {
  for (size_t next = 0; next < placements.size();) {
    Placements batch;
    int64_t blocks = 0;
    for (; next < placements.size() && batch.count < kPerLaunch; ++next) {
      const Placement& p = batch.at[batch.count] = placements[next];
      batch.first_blocks[batch.count++] = blocks;
      blocks += ceil_div(int64_t{p.rows} * ceil_div(p.cols, kWidth), kThreads);
    }
    if (blocks == 0) continue;
    launch(batch.at[0].out.dtype == DType::f64 ? place_kernel<double> : place_kernel<float>, gpu,
           {.blocks = blocks, .threads = kThreads, .starts_early = true}, batch);
  }
}

}  // namespace fastops::lora
