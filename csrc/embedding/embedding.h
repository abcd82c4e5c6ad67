#pragma once

#include "common/dtype.h"
#include "common/gpu.h"

namespace fastops {

struct EmbeddingParams {
  Buffer ids, table, out;
  int64_t row_stride, col_stride;  // of the table
  int64_t tokens, vocabulary, width;
};

void embedding_forward(const Gpu& gpu, const EmbeddingParams& p);

constexpr int kSortedRun = 2048;
// A *stretch* is one id's tokens within a chunk of a sorted run. A long one is summed beforehand.
constexpr int kChunk = 128, kLongStretch = 8;

struct EmbeddingBackwardParams {
  Buffer ids, grad_out, grad_table;
  uint64_t* keys;       // workspace: `tokens`, rounded up to a multiple of kSortedRun
  Buffer stretch_sums;  // workspace: [tokens / kLongStretch, width], by where a stretch starts
  int32_t* present;     // workspace: one for each row of the table
  int64_t tokens, vocabulary, width;
  int64_t padding_id;  // -1 for none
  bool scale_by_frequency;
  bool accumulates;  // onto what grad_table holds
};

void embedding_backward(const Gpu& gpu, const EmbeddingBackwardParams& p);

}  // namespace fastops
