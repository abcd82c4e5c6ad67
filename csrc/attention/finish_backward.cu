// dQ = scale * the float32 sums that a backward kernel leaves. Bound by memory: 6 bytes for each element.
#include "attention/scores.cuh"
#include "common/runtime/launch.cuh"

namespace fastops::attention {

template <typename T>
__global__ void finish_query_gradient_kernel(const __grid_constant__ BackwardParams p, const Tiling tiling,
                                             int chunks) {
  ptx::await_previous_kernel();
  Tile tile;
  // Last to first, since the last sums are still in L2.
  if (!tiling.locate<Side::queries, kQueryPadding>(p.sequences, tiling.items - 1 - blockIdx.x, tile)) return;
  const int first = tile.first + threadIdx.x / kWarpSize * 16;
  const float* sums = p.grad_q_sums + (p.padded_offset(tile, tile.head) + first) / 64 * chunks * kChunkSize;
  T* grad_q = p.grad_q.at<T>(tile.batch, tile.first_query + first, tile.head);
  for (int col = 0; col < p.grad_q.size; col += 64, sums += kChunkSize) {
    float values[32];
    each_index<32>([&](int i) {
      values[i] = load_aligned<kChunkRun>(sums + place_in_chunk(i - i % kChunkRun)).get(i % kChunkRun);
    });
    store_strip(grad_q + col, p.grad_q.row_stride, tile.mask.queries - first, p.grad_q.size - col, values,
                {p.factors.scale, p.factors.scale});
  }
}

void finish_query_gradient(const Gpu& gpu, const BackwardParams& p) {
  const Tiling tiling(p.sequences, Side::queries, kQueryPadding, p.heads, gpu.multiprocessors);
  with_half_type(p.dtype, [&]<typename T>(T) {
    launch(finish_query_gradient_kernel<T>, gpu,
           {.blocks = tiling.items, .threads = kQueryPadding / 16 * kWarpSize, .starts_early = true}, p, tiling,
           sm90_head_size(p) / 64);
  });
}

}  // namespace fastops::attention
