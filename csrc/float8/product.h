// outputs = epilogue(scales * (A * B) + A2 * B2), for e4m3 operands with k contiguous and an optional 16-bit pair.
//
// Two adjacent e4m3 values move as one 16-bit element does, through TMA, cp.async and ldmatrix alike. So the GEMM's
// parts are given a 16-bit problem with half the k, and only the instruction that multiplies is another.
#pragma once

#include "gemm/scheduler.h"

namespace fastops::float8 {

// One for each of an operand's rows, or one for all.
struct Scales {
  const float* values;
  bool is_rowwise;
};

constexpr int kMostMeasured = 2;

// What the kernels need beside the GEMM's job.
struct Scaling {
  Scales a, b, b_up;
  int promotion_stages;            // between two promotions of the sums, or 0 for none
  float* measured[kMostMeasured];  // Optional: the tensorwise scales of the first outputs of a chain that is not basic.
};

gemm::Plan make_plan(const Gpu& gpu, const gemm::Problem& p, const Scaling& scaling);

// In floats.
int64_t workspace_size(const gemm::Problem& p, const gemm::Plan& plan);

void run(const Gpu& gpu, const gemm::Task& task, const Scaling& scaling);

// They are instantiated in units/, so that they build in parallel. T is the type of the result and the second pair.
template <typename T, gemm::TileName kName>
void launch_sm90(const Gpu& gpu, gemm::Job job, const Scaling& scaling);

template <typename T>
void launch_sm80(const Gpu& gpu, const gemm::Job& job, const Scaling& scaling);

}  // namespace fastops::float8
