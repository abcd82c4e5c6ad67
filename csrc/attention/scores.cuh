// What the tensor-core kernels do between their matrix products, on one warp's strip of scores in accumulators.
#pragma once

#include "attention/dropout.cuh"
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

// cap(scale * dot), and its slope by the scaled dot.
struct Logit {
  float value, slope;

  static FASTOPS_DEVICE Logit capped(const Params& p, float dot) {
    const float ratio = ptx::tanh_approx(dot * p.factors.scale_over_cap);
    return {dot == -kInfinity<float> ? dot : p.factors.cap * ratio, 1 - ratio * ratio};
  }

  static FASTOPS_DEVICE Logit scaled(const Params& p, float dot) {
    return {dot == -kInfinity<float> ? dot : dot * p.factors.scale, 1};
  }
};

template <int N>
FASTOPS_DEVICE void to_logits(float (&scores)[N], const Params& p) {
  if (p.factors.cap > 0) return each_index<N>([&](int i) { scores[i] = Logit::capped(p, scores[i]).value; });
  each_index<N>([&](int i) { scores[i] = Logit::scaled(p, scores[i]).value; });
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
    else if (dense.element_bytes == 2)
      load_as(T{}, [](T value) { return widen(value); });
    else
      load_as(float{}, [](float value) { return value; });
    bool any = false;
    each_index<N>([&](int i) { any |= bias[i] != -kInfinity<float>; });
    return __any_sync(kAllLanes, any);
  }

  // Bit j says whether dropout keeps the value at index first + j, for the eight of one block.
  FASTOPS_DEVICE uint32_t survivors(const Dropout& dropout, int first) const {
    Vec<uint32_t, 4> words[2] = {dropout.draw(query_of(first), key_of(first))};
    if (kTransposed) words[1] = dropout.draw(query_of(first + 1), key_of(first));
    uint32_t kept = 0;
    each_index<8>([&](int j) {
      kept |= (kTransposed ? dropout.keeps(words[j % 2], j / 4, half_of(j), accumulator_row(0) % 2)
                           : dropout.keeps(words[0], half_of(j), j / 4, j % 2))
              << j;
    });
    return kept;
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

  // Backward with every modifier. Q K^T becomes the probabilities that dropout keeps, and dO V^T becomes dS. With
  // `bias`, its gradient is left there. lse(i) and delta(i) are those of the query at index i.
  template <int N, typename Lse, typename Delta>
  FASTOPS_DEVICE void differentiate(float (&scores)[N], float (&grads)[N], float* bias, const Params& p, Lse&& lse,
                                    Delta&& delta) const {
    each_index<N / 8>([&](int block) FASTOPS_INLINE {
      const int first = 8 * block;
      const uint32_t kept = p.seed ? survivors(Dropout(p, sequence, head), first) : 0xff;
      Logit logits[8];
      if (p.factors.cap > 0)
        each_index<8>([&](int j) { logits[j] = Logit::capped(p, scores[first + j]); });
      else
        each_index<8>([&](int j) { logits[j] = Logit::scaled(p, scores[first + j]); });
      each_index<8>([&](int j) {
        const int i = first + j;
        const float probability = fast_exp((bias ? logits[j].value + bias[i] : logits[j].value) - lse(i));
        const float grad_logit = probability * ((kept >> j & 1 ? grads[i] * p.factors.keep : 0) - delta(i));
        scores[i] = kept >> j & 1 ? probability : 0;
        grads[i] = grad_logit * logits[j].slope;
        if (bias) bias[i] = grad_logit;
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
