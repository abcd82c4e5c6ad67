// What the two Hopper kernels share: how TMA sees images.
//
// A box is 64 channels of a patch, and lands as a panel with a row for each pixel. A tap moves the box, the layer's
// stride thins it out, and TMA fills the padding with zeros.
#pragma once

#include "common/pipeline.cuh"
#include "common/shared_tile.cuh"
#include "conv/patches.h"

namespace fastops::conv {

constexpr int kLongestBoxSide = 256;

constexpr Coordinates coordinates(int channel, const Pixel& pixel) {
  return {channel, pixel.col, pixel.image, pixel.row};
}

inline TensorMap images_map(const Gpu& gpu, const Images& images, int channels, const Pixel& end, const Pixel& box,
                            int row_step = 1, int col_step = 1) {
  return make_tensor_map(gpu, {.data = images.data,
                               .sizes = {channels, end.col, end.image, end.row},
                               .strides = {images.col_stride, images.image_stride, images.row_stride},
                               .box_rows = box.col,
                               .box_depths = {box.image, box.row},
                               .steps = {col_step, 1, row_step}});
}

// Loads what one tap reads for a patch, and `halo` rows more.
inline TensorMap x_map(const Gpu& gpu, const Problem& p, const Patches& patches, int halo) {
  return images_map(gpu, p.x, p.in_channels, {p.images, p.rows.inputs, p.cols.inputs},
                    {patches.images(), patches.rows() + halo, patches.cols()}, p.rows.stride, p.cols.stride);
}

// Moves 64 consecutive pixels of a patch, which are a box too.
inline TensorMap y_map(const Gpu& gpu, const Problem& p, const Patches& patches) {
  return images_map(gpu, p.y, p.out_channels, patches.end, patches.within(63) + Pixel{1, 1, 1});
}

inline bool fits_box(const Problem& p, const Patches& patches) {
  return larger(patches.rows() * p.rows.stride, patches.cols() * p.cols.stride) <= kLongestBoxSide;
}

// Whether the patch one row further down starts where the swizzle does, so that a descriptor can name it.
inline bool can_slide(const Problem& p, const Patches& patches) {
  return p.rows.stride == 1 && patches.row_pitch() >= 8;
}

// If both blocks of a cluster want this box, the one whose turn it is loads it for both.
FASTOPS_DEVICE void load_box(bool is_shared, int turn, void* destination, const TensorMap& map, Coordinates at,
                             ptx::Mbarrier& full) {
  if (!is_shared) return ptx::tma_load(destination, map, at, full);
  if ((turn + blockIdx.x) % 2 == 0) ptx::tma_load_to_pair(destination, map, at, full);
}

// An estimate for a multiprocessor that multiplies for `tensor_clocks` while it loads. L2 is the narrower limit on the
// loads, and sends a shared byte once for two blocks.
constexpr double clocks_for(double tensor_clocks, double own_bytes, double shared_bytes) {
  constexpr double kBytesPerClockIn = 64, kBytesPerClockOfL2 = 48;
  const double loads =
      larger((own_bytes + shared_bytes) / kBytesPerClockIn, (own_bytes + shared_bytes / 2) / kBytesPerClockOfL2);
  // Where the tensor cores decide, the last term still prefers fewer bytes.
  return larger(tensor_clocks, loads) + loads / 100;
}

int sm90_weight_gradient_splits(const Gpu& gpu, const Problem& p);
void sm90_weight_gradient(const Gpu& gpu, const Problem& p, int splits);

}  // namespace fastops::conv
