#pragma once

#include "common/dtype.h"
#include "common/gpu.h"
#include "common/integer.h"

namespace fastops::sparse {

struct Csr {
  Buffer offsets, columns, values;
  int64_t rows, cols, entries;  // Rows and columns number fewer than 2^31.
};

// A row with more entries than this is cut wherever an entry's position is a multiple of it.
constexpr int kPieceLength = 256;

// out[rows, width] = matrix * dense[cols, width]
struct ProductParams {
  Csr matrix;
  Buffer dense, out;
  Buffer pieces;  // workspace, in the accumulator's dtype: a row of `width` for each kPieceLength entries
  int64_t width;
};

void multiply(const Gpu& gpu, const ProductParams& p);

// The matrix as a list, which backward can deal out evenly and sort. A double holds every dtype's values exactly.
struct alignas(16) Entry {
  int32_t row, col;
  double value;
};

void list_entries(const Gpu& gpu, const Csr& matrix, Entry* list);

// out[i] = left[list[i].row] . right[list[i].col]
struct DotParams {
  const Entry* list;
  Buffer left, right, out;
  int64_t entries, width;
};

void dots_at_entries(const Gpu& gpu, const DotParams& p);

constexpr int kDigitBits = 7, kDigits = 1 << kDigitBits, kRunLength = 2048;

struct TransposeParams {
  Entry *list, *spare;  // Both are overwritten.
  int64_t* counts;      // workspace of count_slots()
  Csr transposed;       // the result, with int64 offsets and int32 columns
};

inline int64_t count_slots(int64_t entries) { return kDigits * (ceil_div(entries, kRunLength) + 1); }

void transpose(const Gpu& gpu, TransposeParams p);

}  // namespace fastops::sparse
