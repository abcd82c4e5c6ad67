// One training batch, made from a data set of byte images that lives on the GPU.
#pragma once

#include "common/dtype.h"
#include "common/gpu.h"

namespace fastops {

struct AugmentParams {
  const uint8_t* images;  // [samples, channels, height, width]
  int64_t strides[4];
  int64_t samples;
  int channels, height, width;
  Buffer labels;   // [samples]
  Buffer indices;  // [batch]: the samples to take
  int64_t batch;
  Buffer mean, deviation;  // [channels], for values from 0 to 1
  const int64_t* seed;
  int shift;  // the furthest that an image moves, along each side
  bool flips;
  Buffer batch_images;  // [batch, height, width, channels]
  int64_t* batch_labels;
};

void augment(const Gpu& gpu, const AugmentParams& p);

}  // namespace fastops
