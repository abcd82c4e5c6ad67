// Cuts the output's pixels into patches: boxes of columns, images and rows, each side a power of two.
//
// A box is what TMA moves, and a pixel's place in it is a few bit fields. Images make up for odd sides: 7 x 7 maps go
// one pixel of many images at a time, with nothing wasted. A patch lies in one plane.
#pragma once

#include "conv/conv.h"

namespace fastops::conv {

struct Patches {
  int col_bits, image_bits, row_bits;  // from the innermost
  Pixel end;

  constexpr int cols() const { return 1 << col_bits; }
  constexpr int images() const { return 1 << image_bits; }
  constexpr int rows() const { return 1 << row_bits; }
  // From a pixel to the one below it. Rows are outermost, so that a vertical tap only shifts a patch in memory.
  constexpr int row_pitch() const { return 1 << (col_bits + image_bits); }

  constexpr uint32_t across() const { return (end.col + cols() - 1) >> col_bits; }
  constexpr uint32_t down() const { return (end.row + rows() - 1) >> row_bits; }
  constexpr int64_t count() const { return int64_t{across()} * down() * end.plane * ceil_div(end.image, images()); }

  constexpr Pixel corner(uint32_t patch) const {
    const uint32_t line = patch / across(), slab = line / down(), stack = end.plane == 1 ? slab : slab / end.plane;
    return {int(stack) << image_bits, int(line % down()) << row_bits, int(patch % across()) << col_bits,
            int(slab - stack * end.plane)};
  }

  // The next patch's corner, without a division.
  constexpr Pixel after(Pixel at) const {
    if ((at.col += cols()) >= end.col) at.col = 0, at.row += rows();
    if (at.row >= end.row) at.row = 0, ++at.plane;
    if (at.plane >= end.plane) at.plane = 0, at.image += images();
    return at;
  }

  constexpr Pixel within(int index) const {
    return {index >> col_bits & (images() - 1), index >> (col_bits + image_bits), index & (cols() - 1)};
  }

  constexpr bool has(const Pixel& pixel) const {
    return pixel.image < end.image && pixel.row < end.row && pixel.col < end.col;
  }

  constexpr int pixels_from(const Pixel& corner) const {
    return smaller(end.image - corner.image, images()) * smaller(end.row - corner.row, rows()) *
           smaller(end.col - corner.col, cols());
  }
};

inline uint32_t checked_tiles(int64_t count) {
  if (count > INT32_MAX) throw std::length_error("fastops: the convolution has over 2^31 tiles");
  return count;
}

constexpr double kUnusable = 1e30;

// The shape of `pixels` pixels that covers the output at the least cost; cost(shape) is that of one patch. Ties go to
// the widest, then the tallest, which keeps to the fewest pages of memory.
template <typename Cost>
Patches choose_patches(const Problem& p, int pixels, Cost&& cost) {
  const int bits = __builtin_ctz(pixels);
  const Pixel end{p.images, p.rows.outputs, p.cols.outputs, p.planes.outputs};
  Patches best{};
  double least = -1;
  for (int col_bits = bits; col_bits >= 0; --col_bits) {
    for (int row_bits = bits - col_bits; row_bits >= 0; --row_bits) {
      const Patches shape{col_bits, bits - col_bits - row_bits, row_bits, end};
      const double total = double(shape.count()) * cost(shape);
      if (least < 0 || total < least) best = shape, least = total;
    }
  }
  checked_tiles(best.count());
  return best;
}

inline Patches choose_patches(const Problem& p, int pixels) {
  return choose_patches(p, pixels, [](const Patches&) { return 1; });
}

// The patches whose products one block of a weight gradient adds up. There are no more splits than patches.
struct Split {
  uint32_t first;
  int count;

  constexpr Split(const Patches& patches, uint32_t splits, uint32_t index) {
    const uint32_t total = patches.count(), even = total / splits, extra = total % splits;
    first = index * even + smaller(index, extra);
    count = even + (index < extra);
  }
};

// The number of splits with the fewest estimated clocks. More of them fill the GPU, and leave more to add up.
inline int choose_splits(const Problem& p, const Patches& patches, int64_t tiles, int64_t blocks_per_wave,
                         double clocks_per_patch) {
  constexpr double kClocksPerBlock = 5000, kBytesPerClock = 1000;
  constexpr int kMostWaves = 4;
  const auto clocks = [&](int64_t splits) {
    const double block = ceil_div(patches.count(), splits) * clocks_per_patch + kClocksPerBlock;
    return ceil_div(tiles * splits, blocks_per_wave) * block + splits * 4.0 * p.all_filters_size() / kBytesPerClock;
  };
  int64_t best = 1;
  for (int waves = 1; waves <= kMostWaves; ++waves) {
    const int64_t splits = smaller(waves * blocks_per_wave / tiles, patches.count());
    if (splits > 1 && clocks(splits) < clocks(best)) best = splits;
  }
  return best;
}

}  // namespace fastops::conv
