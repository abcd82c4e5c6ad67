// A batch norm in training, folded into the 1x1 convolution before it.
//
// z = W x is linear, so the mean and the variance of z follow from the sums of x and of x x^T, which are far narrower
// where the layer widens. The norm then only scales the rows of W and adds a bias, and z is never stored. Backward
// likewise needs only the sums of g and of g x^T, where g is the gradient of the norm's result.
//
// All of it is for bfloat16 on Hopper. Images are dense and aligned, with a row of channels for each pixel.
#pragma once

#include "gemm/gemm.h"

namespace fastops::folding {

constexpr int kMostInputs = 512;

// The sums of left right^T, and then those of left, in one array.
struct PixelSums {
  const bf16 *left, *right;
  int64_t pixels;
  int rows, cols;  // the two widths, in eights

  constexpr int size() const { return rows * (cols + 1); }
};

// `workspace` holds size() so many times. The result is at its start.
int pixel_splits(const Gpu& gpu, const PixelSums& p);
void sum_over_pixels(const Gpu& gpu, const PixelSums& p, float* workspace);

struct Unit {
  int outputs, inputs;  // channels
  float pixels, eps;
  Buffer weight;  // W: [outputs, inputs]
  Buffer gain;    // the norm's weight; optional
};

// What forward makes of it, and backward reads.
struct Fold {
  bf16* weight;        // gain * rstd * W
  float* means;        // of x
  float* moments;      // of z: [count, mean, sum of squared deviations][outputs]
  float* covariances;  // of z and x: [outputs, inputs]
};

// From the PixelSums of x and x. The folded bias is the sum of the two optional ones, less what centres the result.
void fold(const Gpu& gpu, const Unit& unit, const float* sums, Buffer bias, Buffer other_bias, const Fold& out,
          float* folded_bias);

// The gradient of x is g * the folded weight + x * feedback + offset.
struct Gradients {
  const float *products, *sums;  // the PixelSums of g and x
  Buffer weight, gain, bias;     // each optional
  bf16* feedback;                // [inputs, inputs]; optional
  float* offset;
  float* slopes;  // workspace: [outputs]
};

void unfold(const Gpu& gpu, const Unit& unit, const Fold& fold, const Gradients& grads);

// The product with its bias, plus the epilogue's first input if it has one, through ReLU. Its columns come in 32s.
// `signs` gets a bit for each result that is not zero.
void rectified_product(const Gpu& gpu, const gemm::Problem& p, uint32_t* signs);

// out = grad + other_grad where the sign is set, and otherwise zero. The other is optional.
void rectified_gradient(const Gpu& gpu, const bf16* grad, const bf16* other_grad, const uint8_t* signs, bf16* out,
                        int64_t count);

}  // namespace fastops::folding
