// Where each sequence lies in the tensors, and the order in which tiles of it are handed out.
#pragma once

#include <stdexcept>

#include "attention/mask.h"

namespace fastops::attention {

// Lengths stay below this, so that sums of three fit an int. A window this wide is no window.
constexpr int kUnlimited = 1 << 29;
// In workspaces, each sequence's queries are padded to a multiple of the first if dQ has sums, or else of the second.
constexpr int kQueryPadding = 128, kTightPadding = 4;

struct Sequence {
  Mask mask;
  int batch, index;
  int first_query, first_key;  // rows of the tensors
  int first_padded_query;      // a row of the workspaces
  int stored_keys;             // More than mask.keys where a length or padding cuts the keys short.
};

// Where the keys that a row keeps begin and end, and how many they are.
struct KeptKeys {
  int begin, end, count;
};

// Either a batch, or one row that holds many sequences, packed. Then the last is what the boundaries leave over, and
// sees nothing.
struct Sequences {
  int batch, queries, keys;  // the tensors' sizes
  int before, after;         // the window around a query's own key
  bool from_top;             // The first query owns the first key; otherwise the last owns the last.
  int packed;                // how many; 0 for a batch
  int padding;               // of queries in workspaces
  // On the device, and null if not in use. prepare() fills them.
  int32_t *query_starts, *key_starts;  // [packed + 1]
  int32_t* key_lengths;                // [batch]
  uint32_t* kept;                      // [batch, kept_words()]
  KeptKeys* kept_keys;                 // [batch]

  constexpr int kept_words() const { return keys / 32 + 2; }

  // Packed sequence i has its tiles in the slots from starts[i] / rows + i on. That leaves a few slots empty, but needs
  // neither the longest length on the host nor a prefix sum.
  constexpr int slots(int length, int rows) const { return packed ? length / rows + packed : ceil_div(length, rows); }
  constexpr int64_t padded_queries() const {
    return (queries + (packed ? int64_t{packed} * padding : padding - 1)) & -padding;
  }

  constexpr Sequence at(int row, int index) const {
    Sequence s{{queries, keys}, row, packed ? index : row, 0, 0, 0, keys};
    if (packed) {
      s.first_query = query_starts[index], s.mask.queries = query_starts[index + 1] - s.first_query;
      s.first_key = key_starts[index], s.stored_keys = key_starts[index + 1] - s.first_key;
      s.first_padded_query = (s.first_query & -padding) + index * padding;
      s.mask.keys = index + 1 < packed ? s.stored_keys : 0;
    }
    if (key_lengths) s.mask.keys = key_lengths[row];
    const int diagonal = from_top ? 0 : s.mask.keys - s.mask.queries;
    s.mask.low = diagonal - before, s.mask.high = diagonal + after;
    if (kept) {
      const auto [begin, end, count] = kept_keys[row];
      s.mask.first_kept = larger(begin - s.first_key, 0);
      s.mask.keys = smaller(larger(end - s.first_key, 0), s.mask.keys);
      if (count < end - begin) s.mask.kept = kept + int64_t{row} * kept_words(), s.mask.first_bit = s.first_key;
    }
    return s;
  }
};

// Some rows of one head of one sequence: queries or keys.
struct Tile : Sequence {
  int head, first;
  bool is_long;  // in the first half of its head's ranking
};

enum class Side { queries, keys };

// Numbers the tiles. Under a causal mask they differ in length, so the longest go first; but only within a section of
// heads, so that those running together share operands in L2. A section has twice as many tiles as run at once: the
// short ones then fill the time that the long ones leave.
struct Tiling {
  uint32_t heads, slots, section, first_section, items;

  Tiling(const Sequences& s, Side side, int rows, int heads, int resident) : heads(heads) {
    slots = s.slots(side == Side::keys ? s.keys : s.queries, rows);
    const int64_t all_heads = int64_t{s.batch} * heads;
    if (all_heads * slots > INT32_MAX) throw std::length_error("fastops: attention needs more than 2^31 tiles");
    items = all_heads * slots;
    section = larger(2 * resident / larger(slots, 1u), 1u);
    first_section = all_heads % section;
  }

  // False for an empty slot.
  template <Side kSide, int kRows>
  constexpr bool locate(const Sequences& s, uint32_t item, Tile& tile) const {
    const uint32_t whole_heads = item / slots;
    const bool is_first = whole_heads < first_section;
    const uint32_t size = is_first ? first_section : section;
    const uint32_t start = is_first ? 0 : whole_heads - (whole_heads - first_section) % section;
    const uint32_t within = item - start * slots, rank = within / size, flat_head = start + within % size;
    int slot = kSide == Side::keys ? rank : slots - 1 - rank, index = 0;
    if (s.packed) {
      const int32_t* starts = kSide == Side::keys ? s.key_starts : s.query_starts;
      for (int end = s.packed; end - index > 1;) {
        const int middle = (index + end) / 2;
        starts[middle] / kRows + middle <= slot ? index = middle : end = middle;
      }
      slot -= starts[index] / kRows + index;
    }
    const Sequence sequence = s.at(flat_head / heads, index);
    tile = {sequence, static_cast<int>(flat_head % heads), slot * kRows, 2 * rank < slots};
    return slot * kRows < (kSide == Side::keys ? sequence.stored_keys : sequence.mask.queries);
  }
};

}  // namespace fastops::attention
