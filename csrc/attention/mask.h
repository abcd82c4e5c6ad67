// Which keys a query sees. Every path asks here, both to skip blocks and to mask single scores.
#pragma once

#include "common/integer.h"

namespace fastops::attention {

struct Mask {
  int queries, keys;
  int reach;  // Query q sees the keys up to q + reach.

  static constexpr Mask full(int queries, int keys) { return {queries, keys, keys}; }
  // Aligned bottom-right: the last query sees every key.
  static constexpr Mask causal(int queries, int keys) { return {queries, keys, keys - queries}; }

  // One past the last key that the query sees; not above zero if it sees none.
  constexpr int key_end(int query) const { return smaller(query + reach + 1, keys); }
  constexpr int first_query(int key) const { return larger(key - reach, 0); }
  constexpr bool allows(int query, int key) const { return key < key_end(query); }
};

}  // namespace fastops::attention
