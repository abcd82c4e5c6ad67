// Layers with up to four input channels, which fill neither a 16-byte vector nor a tile.
//
// Folding stacks a few rows of a pixel into one *cell* of eight values. The cells under a row of taps are then
// contiguous, and serve as the channels of an ordinary problem whose pixels overlap in memory. The input's gradient
// instead computes a *block* of neighbouring pixels as the channels of one output.
#pragma once

#include "conv/conv.h"

namespace fastops::conv {

constexpr int kCellSize = 8, kMostStemChannels = 4;

// [images, channels, rows, cols], with any strides.
struct StridedImages {
  Buffer buffer;
  int images, channels, rows, cols;
  int64_t image_stride, channel_stride, row_stride, col_stride;

  constexpr int64_t offset(const Pixel& pixel) const {
    return pixel.image * image_stride + pixel.row * row_stride + pixel.col * col_stride;
  }
};

// cells[image, row, col, i * channels + c] = tensor[image, c, rows.at(row, i), cols.at(col)], or zero
void fold(const Gpu& gpu, const StridedImages& tensor, const Axis& rows, const Axis& cols, void* cells);

// tensor[image, c, row, col] =
//     blocks[image, row / height, col / width, (row % height * width + col % width) * channels + c]
void unfold(const Gpu& gpu, const Images& blocks, int height, int width, const StridedImages& tensor);

// One side of the blocks in which a stem's input gradient is computed.
struct BlockSide {
  int size;       // a multiple of the layer's stride
  Axis forward;   // the layer's
  Axis backward;  // from blocks to the output's gradient

  // The layer's tap that joins a block's pixel to the `tap`-th output around it. It may not exist.
  constexpr int layer_tap(int pixel, int tap) const { return pixel - forward.at(backward.at(0, tap)); }
};

// filters[(i * cols.size + j) * channels + c, r, s, k] =
//     weight[k, c, rows.layer_tap(i, r), cols.layer_tap(j, s)], or zero
void spread_filters(const Gpu& gpu, const StridedImages& weight, const BlockSide& rows, const BlockSide& cols,
                    void* filters);

}  // namespace fastops::conv
