// A matrix as e4m3 values and their scales, as it lies and transposed.
#pragma once

#include "common/dtype.h"
#include "common/gpu.h"

namespace fastops::float8 {

// Rows of values are padded with zeros to a multiple of this, which is a stage of the GEMM.
constexpr int kDepth = 128;
constexpr int kMostPartialScales = 512, kRowsInPartialSum = 64;

// One layout of the result. Null if it is not wanted.
struct Quantized {
  uint8_t* values;
  float* scales;  // one for each row of the values, or one for all
};

struct QuantizeParams {
  Buffer x;
  int64_t rows, cols, stride;
  bool is_rowwise;
  Quantized straight, transposed;
  // The tensor's one scale is the largest of these: the scale itself if it is known, and otherwise a workspace.
  float* partial_scales;
  int partials;         // 0 until they are known
  Buffer column_sums;   // Optional: a bias gradient.
  float* partial_sums;  // for that: [rows, padded / kRowsInPartialSum][cols]
};

void quantize(const Gpu& gpu, QuantizeParams p);

// Raises *scale to that of x, for a product whose epilogue could not.
void measure(const Gpu& gpu, Buffer x, int64_t rows, int64_t cols, float* scale);

void clear(const Gpu& gpu, float* values, int64_t count);

// A contiguous copy of values that lie otherwise.
void gather_bytes(const Gpu& gpu, uint8_t* out, const uint8_t* in, int64_t rows, int64_t cols, int64_t row_stride,
                  int64_t col_stride);

}  // namespace fastops::float8
