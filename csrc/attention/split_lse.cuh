// Finds the peak and the rest of rows whose lse is distant, for the tensor-core backward kernels.
//
// It must round each score as they will, so it too takes the tensor cores. Few rows come here, so it reads its
// operands straight from global memory, and leaves its caller few registers to pay for.
#pragma once

#include "attention/float_products.cuh"
#include "attention/scores.cuh"

namespace fastops::attention {

// The scores of 16 queries and 16 keys. Rows past the end repeat the last.
template <typename T>
FASTOPS_DEVICE void score_block(float (&scores)[8], const Params& p, const Tile& tile, int query, int key) {
  constexpr int kPerWord = 4 / sizeof(T);
  const T *q[2], *k[2];
  each_index<2>([&](int half) {
    const int row = accumulator_row(2 * half);
    q[half] = p.q.at<T>(tile.batch, tile.first_query + smaller(query + row, tile.mask.queries - 1), tile.head);
    k[half] = p.k.at<T>(tile.batch, tile.first_key + smaller(key + row, tile.mask.keys - 1), tile.head / p.group);
  });
  // Register r of an A operand, 32 bytes deep from column `first` on.
  const auto word = [&](const T* const(&rows)[2], int first, int r) {
    const int col = first + (r / 2 * 4 + threadIdx.x % 4) * kPerWord;
    return col < p.q.size ? *reinterpret_cast<const uint32_t*>(rows[r % 2] + col) : 0;
  };
  float sums[8] = {};
#pragma unroll 1
  for (int first = 0; first < p.q.size; first += 16) {
    if constexpr (is_half<T>) {
      const uint32_t a[4] = {word(q, first, 0), word(q, first, 1), word(q, first, 2), word(q, first, 3)};
      each_index<2>([&](int half) { ptx::mma<T>(sums + 4 * half, a, word(k, first, half), word(k, first, half + 2)); });
    } else {
      const auto block_of = [&](const T* const(&rows)[2]) {
        return FloatBlock<T>::from([&](int part, int r) { return word(rows, first + 8 * part, r); });
      };
      block_of(q).add_dots_to(sums, block_of(k));
    }
    const bool ends_slice = is_wide(p.row_bytes()) && (first + 16) * sizeof(T) % kSliceBytes == 0;
    if (ends_slice || first + 16 >= p.q.size) each_index<8>([&](int i) { scores[i] += sums[i], sums[i] = 0; });
  }
}

// For a warp's 16 queries from `query` on. Both numbers are logits, or without modifiers dot products.
template <typename T>
FASTOPS_DEVICE void find_split_lse(const BackwardParams& p, const Tile& tile, int query) {
  const float unit = p.is_modified() ? 1 : p.factors.scale;
  const RowSum<float> of_sink{sink_of<float>(p, tile.head) / unit, 0.25f};  // Four lanes share a row.
  RowSum<float> sums[2] = {of_sink, of_sink};
  for (int key = tile.mask.key_begin(query); key < tile.mask.key_end(query, 16); key += 16) {
    const Strip<false> strip{tile, tile.head, query, key};
    float scores[8] = {}, bias[8] = {};
    score_block<T>(scores, p, tile, query, key);
    strip.hide(scores);
    if (p.bias.data) strip.load_bias<T>(bias, p.bias);
    if (p.is_modified()) to_logits<T>(scores, p, bias);
    each_index<2>([&](int half) {
      RowSum<float>& sum = sums[half];
      const auto row = Vec<float, 4>::from([&](int i) { return scores[i / 2 * 4 + 2 * half + i % 2]; });
      const float peak = fmaxf(sum.peak, reduce_lanes<Max>(row.max(), 4));
      const auto weight = [&](float score) { return fast_exp((score - finite_or_zero(peak)) * unit); };
      sum = {peak, sum.total * weight(sum.peak) + row.map(weight).sum()};
    });
  }
  auto* split = static_cast<SplitLse<float>*>(p.split_lse) + p.padded_offset(tile, tile.head);
  each_index<2>([&](int half) {
    const float total = reduce_lanes<Sum>(sums[half].total, 4);
    if (const int row = query + accumulator_row(2 * half); threadIdx.x % 4 == 0 && row < tile.mask.queries)
      split[row] = {finite_or_zero(sums[half].peak), total == 0 ? kInfinity<float> : logf(total) / unit};
  });
}

}  // namespace fastops::attention
