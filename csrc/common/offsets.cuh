// Offsets that cut a list into consecutive spans, like the rows of a CSR matrix.
#pragma once

#include "common/index.cuh"

namespace fastops {

struct Span {
  int64_t begin, end;
};

// Between them, the checks of all the spans prove that the offsets rise from 0 to `length`.
FASTOPS_DEVICE Span checked_span(Buffer offsets, int64_t index, int64_t spans, int64_t length) {
  const int64_t begin = read_index(offsets, index), end = read_index(offsets, index + 1);
  const bool is_inside = 0 <= begin && begin <= end && end <= length;
  if (!is_inside || (index == 0 && begin != 0) || (index == spans - 1 && end != length)) {
    assert(!"fastops: an offset is out of range, or below the one before it");
    __trap();  // Assertions may be compiled out.
  }
  return {begin, end};
}

// The last index below `count` at which `holds`, which is true up to some index and false after it; 0 if there is none.
template <typename Predicate>
FASTOPS_DEVICE int64_t last_where(int64_t count, Predicate&& holds) {
  int64_t found = 0;
  for (; count > 1; count -= count / 2) {
    if (holds(found + count / 2)) found += count / 2;
  }
  return found;
}

// Below `spans`, whatever the offsets hold.
FASTOPS_DEVICE int64_t span_holding(Buffer offsets, int64_t spans, int64_t position) {
  return last_where(spans, [&](int64_t index) { return read_index(offsets, index) <= position; });
}

}  // namespace fastops
