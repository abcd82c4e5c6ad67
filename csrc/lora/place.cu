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

// The few sums of a placement would wait for their loads in turn, so several lanes divide the shares of each.
constexpr int kSharing = 4, kSumsPerWarp = kWarpSize / kSharing, kLoadsInFlight = 8;

// For the whole warp. Lanes without a source have null.
template <typename A>
FASTOPS_DEVICE Vec<A, kWidth> sum_of_shares(const Placement& p, const A* source) {
  Vec<A, kWidth> sums = {};
  for (int first = threadIdx.x % kWarpSize / kSumsPerWarp; source && first < p.shares;
       first += kSharing * kLoadsInFlight) {
    Packed<A, kWidth> loaded[kLoadsInFlight] = {};
    each_index<kLoadsInFlight>([&](int i) {
      if (const int share = first + kSharing * i; share < p.shares)
        loaded[i] = load_aligned<kWidth>(source + share * p.share_stride);
    });
    each_index<kLoadsInFlight>([&](int i) { sums += loaded[i].unpack(); });
  }
  for (int distance = kSumsPerWarp; distance < kWarpSize; distance *= 2)
    sums = sums.map([&](A part) { return part + __shfl_xor_sync(kAllLanes, part, distance); });
  return sums;
}

template <typename A>
__global__ void __launch_bounds__(kThreads) place_kernel(const __grid_constant__ Placements all) {
  int index = all.count - 1;
  while (all.first_blocks[index] > blockIdx.x) --index;
  const Placement& p = all.at[index];
  const int64_t thread = (blockIdx.x - all.first_blocks[index]) * kThreads + threadIdx.x;
  const int64_t vector = p.shares ? thread / kWarpSize * kSumsPerWarp + thread % kSumsPerWarp : thread;
  const int64_t vectors = ceil_div(p.cols, kWidth), row = vector / vectors, source_row = row - p.first_row;
  const int col = (vector - row * vectors) * kWidth, source_col = col - p.first_col;
  const auto exists = [&](int i) {
    return source_row >= 0 && source_row < p.source_rows && source_col + i >= 0 && source_col + i < p.source_cols;
  };
  const int64_t offset = source_row * p.source_strides[0] + source_col * p.source_strides[1];
  ptx::await_previous_kernel();
  Vec<A, kWidth> values;
  if (std::is_same_v<A, float> && p.shares) {
    values = sum_of_shares(p, exists(0) ? p.source.as<A>() + offset : nullptr);
    if (thread % kWarpSize >= kSumsPerWarp) return;
  } else {
    each_index<kWidth>([&](int i) { values[i] = exists(i) ? read<A>(p.source, offset + i * p.source_strides[1]) : 0; });
  }
  if (row >= p.rows) return;
  each_index<kWidth>([&](int i) { values[i] = exists(i) ? A(p.scale) * values[i] : 0; });
  with_pointer<A>(p.out, [&](auto* out) { store(out + row * p.out_stride + col, values, p.cols - col); });
}

void place(const Gpu& gpu, std::span<const Placement> placements) {
  for (size_t next = 0; next < placements.size();) {
    Placements batch;
    int64_t blocks = 0;
    for (; next < placements.size() && batch.count < kPerLaunch; ++next) {
      const Placement& p = batch.at[batch.count] = placements[next];
      batch.first_blocks[batch.count++] = blocks;
      blocks += ceil_div(int64_t{p.rows} * ceil_div(p.cols, kWidth), kThreads / (p.shares ? kSharing : 1));
    }
    if (blocks == 0) continue;
    launch(batch.at[0].out.dtype == DType::f64 ? place_kernel<double> : place_kernel<float>, gpu,
           {.blocks = blocks, .threads = kThreads, .starts_early = true}, batch);
  }
}

}  // namespace fastops::lora
