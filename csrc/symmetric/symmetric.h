// out = alpha A B + beta C + gamma I, for a batch of float16 matrices whose result is known to be symmetric.
#pragma once

#include "gemm/gemm.h"

namespace fastops::symmetric {

struct Coefficients {
  float alpha, beta, gamma;
};

// The side of the result is a multiple of 8. C, which may be null, is the epilogue's first input, and is aligned.
void launch_sm90(const Gpu& gpu, const gemm::Problem& p, const Coefficients& coefficients);
void launch_sm80(const Gpu& gpu, const gemm::Problem& p, const Coefficients& coefficients);

// Without tensor cores the GEMM computes all of A B, and this does the rest.
void finish_products(const Gpu& gpu, const float* products, const gemm::Problem& p, const Coefficients& coefficients);

}  // namespace fastops::symmetric
