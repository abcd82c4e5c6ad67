// RoPE on a product whose rows are tokens and whose columns are heads, such as Q, K and V side by side:
//   (a, b) -> (a cos - b sin, b cos + a sin), for pairs of a head's columns that are `pairs` apart, or adjacent.
#pragma once

#include <bit>

#include "common/divider.h"
#include "gemm/step.h"

namespace fastops::gemm {

struct Rope : Step {
  static constexpr bool kTakesStrips = true;

  const void *cos, *sin;  // [samples, length, pairs], with contiguous rows
  int64_t sample_stride, position_stride;
  Divider by_length;
  int head_size, pairs;
  int rotated_cols;  // Later heads stay as they are, and so do a head's columns from 2 * pairs on.
  DType table_dtype;
  bool interleaved;

  // Where a token's row starts in the tables.
  constexpr int64_t table_offset(uint32_t token) const {
    const uint32_t position = by_length.split_small(token);
    return token * sample_stride + position * position_stride;
  }

  constexpr bool rotates(int col) const { return col < rotated_cols && col % head_size < 2 * pairs; }

  // The square tile has no registers to spare.
  static constexpr bool is_compiled_for(TileName tile) { return tile != TileName::simt && tile != TileName::square; }

  // Both columns of a pair must lie in one tile, and on tensor cores a thread reads the tables two values at a time.
  bool fits(TileName tile, DType dtype) const {
    if (tile == TileName::skinny) return interleaved ? head_size % 2 == 0 : pairs % 8 == 0 && head_size % 16 == 0;
    const auto addresses = reinterpret_cast<uintptr_t>(cos) | reinterpret_cast<uintptr_t>(sin);
    const bool is_aligned = addresses % (2 * size_of(table_dtype)) == 0 && (sample_stride | position_stride) % 2 == 0;
    return (pairs == 32 || pairs == 64) && tile_shape(tile).n % (2 * pairs) == 0 &&
           std::has_single_bit(unsigned(head_size)) && (table_dtype == dtype || table_dtype == DType::f32) &&
           is_aligned;
  }
};

#if FASTOPS_DEVICE_CODE

template <typename A>
FASTOPS_DEVICE void rotate(A& a, A& b, A cos, A sin) {
  const A first = a * cos - b * sin;
  b = b * cos + a * sin;
  a = first;
}

template <typename Fragment>
FASTOPS_DEVICE void apply(const Rope& rope, Fragment& f) {
  using A = Accumulator<typename Fragment::Out>;
  const int64_t offset = rope.table_offset(f.row);
  FASTOPS_UNROLL
  for (int i = 0; i < Fragment::kSize; ++i) {
    const int col = f.col + i, in_head = col % rope.head_size;
    if (!rope.rotates(col)) continue;
    const bool is_second = rope.interleaved ? in_head % 2 : in_head >= rope.pairs;
    const int distance = rope.interleaved ? 1 : rope.pairs;
    const int pair = rope.interleaved ? in_head / 2 : in_head - is_second * distance;
    const auto from = [&](const void* table) {
      return read<A>({const_cast<void*>(table), rope.table_dtype}, offset + pair);
    };
    A other = f.product_at(is_second ? col - distance : col + distance);
    rotate(f.z[i], other, from(rope.cos), is_second ? -from(rope.sin) : from(rope.sin));
  }
}

// Rotates each 2 * kPairs columns of a strip that start a rotated head, by the tables' columns from `first_pair` on.
//
// A thread holds both values of each of its pairs, at the same places in every head. So it reads the tables once for
// all the heads, and as much at a time as its registers allow, since each batch waits for L2.
template <int kPairs, bool kInterleaved, typename Strip>
FASTOPS_DEVICE void rotate_heads(const Rope& rope, Strip& strip, int first_col, int first_pair = 0) {
  constexpr int kOfThread = kPairs / 2, kBatch = smaller(kOfThread, std::bit_floor(Strip::kSpareRegisters / 2u));
  int64_t offsets[2];  // of the thread's two rows
  FASTOPS_UNROLL
  for (int half = 0; half < 2; ++half)
    offsets[half] = rope.table_offset(strip.row(half)) + first_pair + threadIdx.x % 4 * (kInterleaved ? 1 : 2);

  static_for<kOfThread / kBatch>([&](auto batch) FASTOPS_INLINE {
    Vec<float, kBatch> cos, sin;
    const auto fetch = [&]<typename Table>(const Table* table, Vec<float, kBatch>& values) {
      FASTOPS_UNROLL
      for (int i = 0; i < kBatch; i += 2) {
        const int pair = batch * kBatch + i;
        if constexpr (kInterleaved) {
          values[i] = widen(table[offsets[0] + 2 * pair]), values[i + 1] = widen(table[offsets[1] + 2 * pair]);
        } else {
          const auto two = load_aligned<2>(table + offsets[pair / 2 % 2] + pair / 4 * 8).unpack();
          values[i] = two[0], values[i + 1] = two[1];
        }
      }
    };
    const auto fetch_both = [&]<typename Table>(Table) {
      fetch(static_cast<const Table*>(rope.cos), cos), fetch(static_cast<const Table*>(rope.sin), sin);
    };
    rope.table_dtype == DType::f32 ? fetch_both(float{}) : fetch_both(typename Strip::Element{});

    FASTOPS_UNROLL
    for (int head = 0; head < Strip::kCols / (2 * kPairs); ++head) {
      const int col = first_col + head * 2 * kPairs;
      if (col >= rope.rotated_cols || (col & (rope.head_size - 1)) != 0) continue;
      FASTOPS_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int pair = batch * kBatch + i, first = head * kPairs + (kInterleaved ? 2 * pair : pair);
        rotate(strip.z[first], strip.z[first + (kInterleaved ? 1 : kOfThread)], cos[i], sin[i]);
      }
    }
  });
}

template <typename Strip>
FASTOPS_DEVICE void apply_to_strip(const Rope& rope, Strip& strip) {
  if (strip.col >= rope.rotated_cols) return;
  const auto rotate_by = [&](auto pairs, int first_col, int first_pair) FASTOPS_INLINE {
    rope.interleaved ? rotate_heads<pairs.value, true>(rope, strip, first_col, first_pair)
                     : rotate_heads<pairs.value, false>(rope, strip, first_col, first_pair);
  };
  if constexpr (Strip::kHasNeighbor) {
    // With 64 pairs, each of two warps rotates 32 of them, once it holds both their columns.
    const int col = strip.col, in_head = col & (2 * rope.pairs - 1);
    const bool trades = rope.pairs == 64 && !rope.interleaved;
    if (trades) strip.trade_halves();
    rotate_by(Constant<32>{}, col - in_head, in_head / 2);
    if (trades) strip.trade_halves();
  } else {
    if constexpr (Strip::kCols % 128 == 0) {
      if (rope.pairs == 64) return rotate_by(Constant<64>{}, strip.col, 0);
    }
    rotate_by(Constant<32>{}, strip.col, 0);
  }
}

#endif

}  // namespace fastops::gemm
