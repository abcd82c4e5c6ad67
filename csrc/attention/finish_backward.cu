// dQ = scale * the float32 sums that a backward kernel leaves. Bound by memory: 6 bytes for each element.
#include "attention/results.cuh"
#include "common/runtime/launch.cuh"

namespace fastops::attention {

constexpr int kFinishWarps = kQueryPadding / 16;

template <typename T>
__global__ void finish_query_gradient_kernel(const __grid_constant__ BackwardParams p, const Tiling tiling,
                                             int chunks) {
  ptx::await_previous_kernel();
  Tile tile;
  // Last to first, since the last sums are still in L2.
  if (!tiling.locate<Side::queries, kQueryPadding>(p.sequences, tiling.items - 1 - blockIdx.x, tile)) return;
  const int warp = threadIdx.x / kWarpSize, first = tile.first + 16 * warp;
  StagedStrip<T>& staging = dynamic_shared<StagedStrip<T>>()[warp];
  T* grad_q = p.grad_q.at<T>(tile.batch, tile.first_query + first, tile.head);
  int64_t chunk = (p.padded_offset(tile, tile.head) + first) / 64 * chunks;
  for (int col = 0; col < p.grad_q.size; col += 64, ++chunk) {
    const bool is_written = !p.flags || p.flags[chunk];  // Otherwise its queries see no key.
    const float* sums = p.grad_q_sums + chunk * kChunkSize;
    float values[32];
    each_index<32>([&](int i) {
      values[i] = load_aligned<kChunkRun>(sums + place_in_chunk(i - i % kChunkRun)).get(i % kChunkRun);
    });
    __syncwarp();
    each_index<16>([&](int i) {
      const uint32_t pair = ptx::narrow_pair<T>(values[2 * i] * p.factors.scale, values[2 * i + 1] * p.factors.scale);
      *reinterpret_cast<uint32_t*>(staging.at_accumulator(2 * i)) = is_written ? pair : 0;
    });
    __syncwarp();
    staging.template drain<kWarpSize>(grad_q + col, p.grad_q.row_stride, tile.mask.queries - first,
                                      p.grad_q.size - col);
  }
}

void finish_query_gradient(const Gpu& gpu, const BackwardParams& p) {
  const Tiling tiling(p.sequences, Side::queries, kQueryPadding, p.heads, gpu.multiprocessors);
  with_half_type(p.dtype, [&]<typename T>(T) {
    launch(finish_query_gradient_kernel<T>, gpu,
           {.blocks = tiling.items,
            .threads = kFinishWarps * kWarpSize,
            .shared_bytes = kFinishWarps * sizeof(StagedStrip<T>),
            .starts_early = true},
           p, tiling, sm90_head_size(p) / 64);
  });
}

}  // namespace fastops::attention
