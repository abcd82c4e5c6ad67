// A batch norm in training, folded into the 1x1 convolution before it.
//
// z = W x is linear, so the mean and the variance of z follow from the sums of x and of x x^T, which are far narrower
// where the layer widens. The norm then only scales the rows of W and adds a bias, and z is never stored. Backward
// likewise needs only the sums of g and of g x^T, where g is the gradient of the norm's result.
#pragma once

#include "gemm/gemm.h"

namespace fastops::folding {

constexpr int kMostInputs = 512;

// Of two dense and aligned matrices with a row for each pixel, whose widths are multiples of 8. Only on Hopper.
struct PixelSums {
  const bf16 *left, *right;
  int64_t pixels;
  int rows, cols;         // the two widths
  Buffer products, sums;  // of left right^T, and of left
};

// The workspace holds both results so many times.
int pixel_splits(const Gpu& gpu, const PixelSums& p);
void sum_over_pixels(const Gpu& gpu, const PixelSums& p, float* workspace);

// What both directions read. The sums are over the pixels.
struct Unit {
  int outputs, inputs;  // channels; the inputs come in eights
  float pixels, eps;
  Buffer weight;  // W: [outputs, inputs]
  Buffer gain;    // the norm's weight; optional
  const float* input_sums;
};

// What forward makes of it.
struct Fold {
  bf16* weight;        // gain * rstd * W
  float* moments;      // of z: [count, mean, sum of squared deviations][outputs]
  float* covariances;  // of z and x: [outputs, inputs]
};

// `products` are the sums of x x^T. The folded bias is the sum of the two optional ones, less what centres the result.
void fold(const Gpu& gpu, const Unit& unit, const float* products, Buffer bias, Buffer other_bias, const Fold& out,
          float* folded_bias);

// With the feedback and the offset, the gradient of x is g * the folded weight + x * feedback + offset.
struct Gradients {
  const float *products, *sums;  // of g x^T, and of g
  Buffer weight, gain, bias;     // each optional
  bf16* feedback;                // [inputs, inputs]; optional
  float* offset;
  float* slopes;  // workspace: [outputs]
};

void unfold(const Gpu& gpu, const Unit& unit, const Fold& fold, const Gradients& grads);

// The product with its bias, plus the epilogue's first input if it has one, through ReLU. In bfloat16 on Hopper, with
// aligned rows of a multiple of 32 columns. `signs` gets a bit for each result that is not zero.
void rectified_product(const Gpu& gpu, const gemm::Problem& p, uint32_t* signs);

// out = grad + other_grad where the sign is set, and otherwise zero. The other is optional.
void rectified_gradient(const Gpu& gpu, const bf16* grad, const bf16* other_grad, const uint8_t* signs, bf16* out,
                        int64_t count);

}  // namespace fastops::folding
