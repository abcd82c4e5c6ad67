// What the two Hopper kernels share: how TMA sees images.
//
// A box is 128 bytes of channels of a patch, and lands as a panel with a row for each pixel. A tap moves the box, the
// layer's stride thins it out, and TMA fills the padding with zeros. Groups or planes are a fifth dimension, so a box
// never runs from one group into the next.
#pragma once

#include "common/plan_cache.h"
#include "common/shared_tile.cuh"
#include "common/wgmma_pipeline.cuh"
#include "conv/patches.h"

namespace fastops::conv {

constexpr int kLongestBoxSide = 256;

constexpr int panel_channels(DType dtype) { return kPanelRowBytes / size_of(dtype); }

// A layer has groups or planes, never both.
constexpr bool is_5d(const Problem& p) { return p.groups > 1 || p.has_planes(); }

constexpr Coordinates5 coordinates(int channel, const Pixel& pixel, int group) {
  return {{channel, pixel.col, pixel.image, pixel.row}, pixel.plane + group};
}

// Completes a box of four dimensions.
inline TensorMap map_of(const Gpu& gpu, const Problem& p, const Images& images, int planes, TensorBox box) {
  box.data = images.data, box.dtype = p.dtype;
  if (p.groups > 1) box.outermost_size = p.groups, box.outermost_stride = images.group_stride;
  if (p.has_planes()) box.outermost_size = planes, box.outermost_stride = images.plane_stride;
  return make_tensor_map(gpu, box);
}

// Loads what one tap reads for a patch, and `halo` rows more.
inline TensorMap x_map(const Gpu& gpu, const Problem& p, const Patches& patches, int halo) {
  return map_of(gpu, p, p.x, p.planes.inputs,
                {.sizes = {p.in_channels, p.cols.inputs, p.images, p.rows.inputs},
                 .strides = {p.x.col_stride, p.x.image_stride, p.x.row_stride},
                 .box_rows = patches.cols(),
                 .box_depths = {patches.images(), patches.rows() + halo},
                 .steps = {p.cols.stride, 1, p.rows.stride},
                 .rounds_to_tf32 = true});
}

// Moves as many consecutive pixels of a patch as a panel has channels. They are a box too.
inline TensorMap y_map(const Gpu& gpu, const Problem& p, const Patches& patches, bool is_operand = false) {
  const Pixel last = patches.within(panel_channels(p.dtype) - 1);
  return map_of(gpu, p, p.y, p.planes.outputs,
                {.sizes = {p.out_channels, p.cols.outputs, p.images, p.rows.outputs},
                 .strides = {p.y.col_stride, p.y.image_stride, p.y.row_stride},
                 .box_rows = last.col + 1,
                 .box_depths = {last.image + 1, last.row + 1},
                 .rounds_to_tf32 = is_operand});
}

inline bool fits_box(const Problem& p, const Patches& patches) {
  return larger(patches.rows() * p.rows.stride, patches.cols() * p.cols.stride) <= kLongestBoxSide;
}

// Whether the patch one row further down starts where the swizzle does, so that a descriptor can name it.
inline bool can_slide(const Problem& p, const Patches& patches) {
  return p.rows.stride == 1 && patches.row_pitch() >= 8;
}

// If both blocks of a cluster want this box, the one whose turn it is loads it for both.
template <bool k5d>
FASTOPS_DEVICE void load_box(bool is_shared, int turn, void* destination, const TensorMap& map, Coordinates5 at,
                             ptx::Mbarrier& full) {
  if (!is_shared)
    return k5d ? ptx::tma_load_5d(destination, map, at, full) : ptx::tma_load(destination, map, at.inner, full);
  if ((turn + blockIdx.x) % 2 != 0) return;
  k5d ? ptx::tma_load_5d_to_pair(destination, map, at, full) : ptx::tma_load_to_pair(destination, map, at.inner, full);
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

// A search for patches tries dozens of shapes, and sees no more of a problem than its sizes.
template <typename Search>
auto cached_search(const Problem& p, int multiprocessors, const Search& search) {
  return cached_plan(search, size_of(p.dtype), p.images, p.groups, p.in_channels, p.out_channels, p.rows, p.cols,
                     p.planes, multiprocessors);
}

int sm90_wgrad_splits(const Gpu& gpu, const Problem& p);
void sm90_wgrad(const Gpu& gpu, const Problem& p, int splits);

}  // namespace fastops::conv
