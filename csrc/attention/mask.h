// Which keys a query sees. Every path asks here, both to skip blocks and to mask single scores.
#pragma once

#include "common/integer.h"

namespace fastops::attention {

// Answers about single scores come as words, in which bit i stands for the i-th key or query from the one given.
struct Span {
  int begin, end;

  constexpr uint32_t word_from(int first) const { return bits_below(end - first) & ~bits_below(begin - first); }
  static constexpr uint32_t bits_below(int count) { return (uint64_t{1} << smaller(larger(count, 0), 32)) - 1; }
};

// For one sequence: a band around the diagonal, less the keys that are padding.
struct Mask {
  int queries, keys;
  int low, high;         // Query q sees the keys from q + low to q + high.
  const uint32_t* kept;  // a bit for each key, from bit `first_bit` on, and a spare word; null without holes
  int first_bit;
  int first_kept;  // Padding at the ends needs no bits: this and `keys` exclude it.

  constexpr int key_begin(int query) const { return larger(query + low, first_kept); }
  constexpr int key_end(int query) const { return smaller(query + high + 1, keys); }
  constexpr int query_begin(int key) const { return larger(key - high, 0); }
  constexpr int query_end(int key) const { return smaller(key - low + 1, queries); }

  constexpr Span band_of(int query) const { return {key_begin(query), key_end(query)}; }
  constexpr Span queries_seeing(int key) const { return {query_begin(key), keeps(key) ? query_end(key) : 0}; }

  // Only if `kept` is set. Bits past the last key mean nothing.
  constexpr uint32_t kept_from(int key) const {
    const unsigned bit = first_bit + smaller(key, keys);
    return (kept[bit / 32] | uint64_t{kept[bit / 32 + 1]} << 32) >> bit % 32;
  }

  constexpr bool keeps(int key) const { return key >= first_kept && key < keys && (!kept || kept_from(key) & 1); }
  constexpr bool allows(int query, int key) const { return key >= query + low && key <= query + high && keeps(key); }

  // The rest is about blocks: `rows` queries from `query` on, and `cols` keys from `key` on.

  constexpr int key_end(int query, int rows) const { return key_end(smaller(query + rows, queries) - 1); }
  constexpr int query_end(int key, int cols) const { return query_end(smaller(key + cols, keys) - 1); }

  constexpr bool band_misses(int query, int rows, int key, int cols) const {
    return key > query + rows - 1 + high || key + cols <= query + low;
  }

  constexpr bool allows_all(int query, int rows, int key, int cols) const {
    if (key < key_begin(query + rows - 1) || key + cols > key_end(query)) return false;
    return !kept || !has_key(key, cols, ~0u);
  }

  constexpr bool keeps_any(int key, int cols) const {
    return key + cols > first_kept && key < keys && (!kept || has_key(key, cols, 0));
  }

  // The first of the blocks from `key` on that is not all padding; at least `end` if there is none before that.
  constexpr int next_block(int key, int cols, int end) const {
    while (kept && key < end && !has_key(key, cols, 0)) key += cols;
    return key;
  }

 private:
  // Whether a block has a kept key, or with `flip` all ones a padded one.
  constexpr bool has_key(int key, int cols, uint32_t flip) const {
    const int end = smaller(key + cols, keys);
    for (; key < end; key += 32) {
      if ((kept_from(key) ^ flip) & Span::bits_below(end - key)) return true;
    }
    return false;
  }
};

}  // namespace fastops::attention
