// What the tensor-core kernels do between their matrix products, on one warp's strip of scores in accumulators.
#pragma once

#include "attention/dropout.cuh"
#include "attention/row_sum.cuh"
#include "common/reduce.cuh"
#include "common/shared_tile.cuh"

namespace fastops::attention {

// Which of a thread's two rows in a strip a value belongs to.
constexpr int half_of(int index) { return index / 2 % 2; }

// The `index`-th kCount of an array of registers.
template <int kCount, typename Value, int N>
FASTOPS_DEVICE Value (&part_of(Value (&values)[N], int index))
    [kCount] { return *reinterpret_cast<Value(*)[kCount]>(values + index * kCount); }

// Sets to -inf what seen(half, col) does not allow. That returns a word for the 32 columns from `col` on.
template <int N, typename Seen>
FASTOPS_DEVICE void hide_unless(float (&scores)[N], Seen&& seen) {
  each_index<2 * ceil_div(N, 16)>([&](int part) FASTOPS_INLINE {
    const int half = part % 2, first = part / 2 * 16 + 2 * half;
    const uint32_t word = seen(half, part / 2 * 32 + accumulator_col(0));
    each_index<8>([&](int j) {
      if (const int i = first + j / 2 * 4 + j % 2; i < N && !(word >> (j / 2 * 8 + j % 2) & 1))
        scores[i] = -kInfinity<float>;
    });
  });
}

// For a thread whose two rows are these queries, and whose strip starts at `key`.
template <int N>
FASTOPS_DEVICE void hide_keys(float (&scores)[N], const Mask& mask, Vec<int, 2> queries, int key) {
  const Span bands[] = {mask.band_of(queries[0]), mask.band_of(queries[1])};
  if (__any_sync(kAllLanes, larger(bands[0].begin, bands[1].begin) > key)) {
    hide_unless(scores, [&](int half, int col) { return bands[half].word_from(key + col); });
  } else {  // A causal mask cuts only the end, which takes a single comparison.
    each_index<N>([&](int i) {
      if (i / 4 * 8 + i % 2 >= bands[half_of(i)].end - key - accumulator_col(0)) scores[i] = -kInfinity<float>;
    });
  }
  if (mask.kept) hide_unless(scores, [&](int, int col) { return mask.kept_from(key + col); });
}

// Turns dot products into cap(scale * dot) + bias(i). Hidden ones stay -inf. Under a cap it calls capped(i, derivative
// by the scaled dot). The multiply-adds are explicit, so that every kernel rounds a logit alike.
template <typename T, int N, typename Bias, typename Capped>
FASTOPS_DEVICE void to_logits(float (&scores)[N], const Params& p, Bias&& bias, Capped&& capped) {
  const Factors<float>& f = p.factors;
  if (f.cap > 0) {
    each_index<N>([&](int i) {
      const float x = scores[i] * f.scale_over_cap, ratio = std::is_same_v<T, float> ? tanhf(x) : ptx::tanh_approx(x);
      if (scores[i] != -kInfinity<float>) scores[i] = fmaf(f.cap, ratio, bias(i));
      capped(i, 1 - ratio * ratio);
    });
  } else if (f.scale > 0) {
    each_index<N>([&](int i) { scores[i] = fmaf(scores[i], f.scale, bias(i)); });
  } else {
    each_index<N>([&](int i) {
      if (scores[i] != -kInfinity<float>) scores[i] = fmaf(scores[i], f.scale, bias(i));
    });
  }
}

template <typename T, int N>
FASTOPS_DEVICE void to_logits(float (&scores)[N], const Params& p, const float* bias = nullptr) {
  to_logits<T>(scores, p, [&](int i) { return bias ? bias[i] : 0; }, [](int, float) {});
}

struct Unchanged {
  FASTOPS_DEVICE float operator()(int, float probability) const { return probability; }
};

// A logit becomes its probability if dropout keeps it, and its entry of dO V^T becomes its gradient.
FASTOPS_DEVICE void differentiate_logit(float& logit, float& grad, bool is_kept, float probability, float delta,
                                        const Params& p) {
  grad = probability * ((is_kept ? grad * p.factors.keep : 0) - delta);
  logit = is_kept ? probability : 0;
}

// In a block of a TiledBias, the place of a thread's four values from index i on.
FASTOPS_DEVICE int place_in_block(int i) { return i * kWarpSize + threadIdx.x % kWarpSize * 4; }

FASTOPS_DEVICE void load_block(float (&values)[8], const float* block) {
  each_index<2>([&](int run) {
    const Packed<float, 4> packed = load_aligned<4>(block + place_in_block(4 * run));
    each_index<4>([&](int i) { values[4 * run + i] = packed.get(i); });
  });
}

// The place of a strip, whose rows are queries or, transposed, keys. Both numbers are multiples of 16.
template <bool kTransposed>
struct Strip {
  const Sequence& sequence;
  int head, query, key;

  FASTOPS_DEVICE int query_of(int i) const { return query + (kTransposed ? accumulator_col(i) : accumulator_row(i)); }
  FASTOPS_DEVICE int key_of(int i) const { return key + (kTransposed ? accumulator_row(i) : accumulator_col(i)); }

  FASTOPS_DEVICE bool exists(int i) const {
    return query_of(i) < sequence.mask.queries && key_of(i) < sequence.mask.keys;
  }

  FASTOPS_DEVICE int64_t offset_in(const Dense& dense, int i) const {
    const int down = 8 * half_of(i), across = i / 4 * 8 + i % 2;
    return dense.offset(sequence.batch, head, query_of(0), key_of(0)) +
           dense.offset(0, 0, kTransposed ? across : down, kTransposed ? down : across);
  }

  template <int N>
  FASTOPS_DEVICE void hide(float (&scores)[N]) const {
    const Mask& mask = sequence.mask;
    if constexpr (kTransposed) {
      const Span spans[] = {mask.queries_seeing(key_of(0)), mask.queries_seeing(key_of(2))};
      hide_unless(scores, [&](int half, int col) { return spans[half].word_from(query + col); });
    } else {
      hide_keys(scores, mask, {query_of(0), query_of(2)}, key);
    }
  }

  // Returns whether any score of the warp is left, so that a block which the bias masks costs no products.
  template <typename T, int N>
  FASTOPS_DEVICE bool load_bias(float (&bias)[N], const Dense& dense) const {
    const auto load_as = [&]<typename Element>(Element, auto&& convert) FASTOPS_INLINE {
      Element elements[N] = {};
      each_index<N>([&](int i) {
        if (exists(i)) elements[i] = static_cast<const Element*>(dense.data)[offset_in(dense, i)];
      });
      each_index<N>([&](int i) { bias[i] = convert(elements[i]); });
    };
    if (dense.element_bytes == 1)
      load_as(uint8_t{}, [](uint8_t seen) { return seen ? 0 : -kInfinity<float>; });
    else if (dense.element_bytes == 4)
      load_as(float{}, [](float value) { return value; });
    else if constexpr (is_half<T>)
      load_as(T{}, [](T value) { return widen(value); });
    bool any = false;
    each_index<N>([&](int i) { any |= bias[i] != -kInfinity<float>; });
    return __any_sync(kAllLanes, any);
  }

  template <typename Sum = float, int N>
  FASTOPS_DEVICE void add_to(const Dense& sums, const float (&values)[N]) const {
    each_index<N>([&](int i) {
      if (exists(i)) atomicAdd(static_cast<Sum*>(sums.data) + offset_in(sums, i), Sum(values[i]));
    });
  }

  // Bit j says whether dropout keeps the value at index first + j, for the eight of one block.
  FASTOPS_DEVICE uint32_t survivors(const Dropout& dropout, int first) const {
    // Transposed, a thread needs half of each of two draws, and the thread of the next key the other halves.
    const int is_odd = kTransposed && accumulator_row(0) % 2;
    const Vec<uint32_t, 4> words = dropout.draw(query_of(first) + is_odd, key_of(first));
    uint32_t kept = 0;
    each_index<8>([&](int j) {
      kept |= dropout.keeps(words, kTransposed ? j / 4 : half_of(j), kTransposed ? half_of(j) : j / 4, j % 2) << j;
    });
    if constexpr (kTransposed) {
      const uint32_t other = __shfl_xor_sync(kAllLanes, kept, 4);
      return is_odd ? (other >> 1 & 0x55) | (kept & 0xaa) : (kept & 0x55) | (other << 1 & 0xaa);
    }
    return kept;
  }

  // The same for a whole strip, 32 values to a word.
  template <int kWords>
  FASTOPS_DEVICE void find_survivors(uint32_t (&kept)[kWords], const Params& p) const {
    each_index<kWords>([&](int word) { kept[word] = p.seed ? 0 : ~0u; });
    if (!p.seed) return;
    const Dropout dropout(p, sequence, head);
#pragma unroll 1
    for (int first = 0; first < 32; first += 8)
      each_index<kWords>([&](int word)
                             FASTOPS_INLINE { kept[word] |= survivors(dropout, 32 * word + first) << first; });
  }

  template <int N>
  FASTOPS_DEVICE void drop(float (&weights)[N], const Params& p) const {
    if (!p.seed) return;
    const Dropout dropout(p, sequence, head);
    each_index<N / 8>([&](int block) FASTOPS_INLINE {
      const uint32_t kept = survivors(dropout, 8 * block);
      each_index<8>([&](int j) { weights[8 * block + j] = kept >> j & 1 ? weights[8 * block + j] : 0; });
    });
  }

  // `split` starts at the sequence's first query. Takes the values from index `first` on. A lane loads one query's pair
  // and passes it round, since loads for each score would cost registers even where they never run.
  template <int N>
  FASTOPS_DEVICE void subtract_split_lse(float (&scores)[N], const SplitLse<float>* split, int first = 0) const {
    SplitLse<float> mine;
    each_index<N>([&](int i) {
      const int row = query + (kTransposed ? 2 * (first + i) : 0) + threadIdx.x % kWarpSize;
      if (kTransposed ? i % 16 == 0 : i == 0) mine = split[smaller(row, sequence.mask.queries - 1)];
      const auto of_query = [&](float value) {
        return __shfl_sync(kAllLanes, value, kTransposed ? accumulator_col(i % 16) : accumulator_row(i));
      };
      scores[i] = SplitLse<float>{of_query(mine.peak), of_query(mine.rest)}.subtracted_from(scores[i]);
    });
  }

  // Backward with every modifier. Q K^T becomes the probabilities that dropout keeps, and dO V^T becomes dS. With
  // `bias`, its gradient is left there. lse(i) and delta(i) are those of the query at index i, and each
  // probability passes through adjust(i, probability).
  template <typename T, int N, typename Lse, typename Delta, typename Adjust = Unchanged>
  FASTOPS_DEVICE void differentiate(float (&scores)[N], float (&grads)[N], float* bias, const BackwardParams& p,
                                    const SplitLse<float>* split, Lse&& lse, Delta&& delta,
                                    Adjust&& adjust = {}) const {
    each_index<N / 8>([&](int block) FASTOPS_INLINE {
      const int first = 8 * block;
      const uint32_t kept = p.seed ? survivors(Dropout(p, sequence, head), first) : 0xff;
      float (&logits)[8] = part_of<8>(scores, block);
      auto derivatives = Vec<float, 8>::filled(1);
      to_logits<T>(
          logits, p, [&](int j) { return bias ? bias[first + j] : 0; },
          [&](int j, float derivative) { derivatives[j] = derivative; });
      if (split) subtract_split_lse(logits, split, first);
      each_index<8>([&](int j) {
        const int i = first + j;
        differentiate_logit(scores[i], grads[i], kept >> j & 1, adjust(i, fast_exp(scores[i] - lse(i))), delta(i), p);
        if (bias) bias[i] = grads[i];
        grads[i] *= derivatives[j];
      });
    });
  }
};

// Rounded accumulators are already laid out as the A operand of the next product.
template <typename T, int N>
FASTOPS_DEVICE void round_pairs(uint32_t (&pairs)[N / 2], const float (&values)[N]) {
  each_index<N / 2>([&](int i) { pairs[i] = ptx::narrow_pair<T>(values[2 * i], values[2 * i + 1]); });
}

// From an array with a value for each column, that of the accumulator at index i. Neighbours share a load.
FASTOPS_DEVICE float of_column(const float* values, int i) {
  return load_aligned<2>(values + accumulator_col(i & ~1)).get(i % 2);
}

}  // namespace fastops::attention
