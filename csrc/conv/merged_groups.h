// A group of a few channels would fill a corner of a tile. So several are merged into one, whose filters are
// block-diagonal: multiplying the zeros costs less than a tile for each.
#pragma once

#include "conv/layer.h"

namespace fastops::conv {

// With as many groups in one as leaves the fewest tiles of 64 by 64 channels, if that saves at least two in three.
inline Problem with_merged_groups(Problem p) {
  constexpr int kTile = 64, kMostMerged = 128;
  const auto tiles = [&](int64_t merged) {
    return p.groups / merged * ceil_div(merged * p.in_channels, kTile) * ceil_div(merged * p.out_channels, kTile);
  };
  int best = 1;
  for (int merged = 3; merged <= smaller(p.groups, kMostMerged); ++merged) {
    if (p.groups % merged == 0 && tiles(merged) < tiles(best) && 3 * tiles(merged) <= tiles(1)) best = merged;
  }
  p.merged = best, p.groups /= best, p.in_channels *= best, p.out_channels *= best;
  return p;
}

// A weight in the form that the layer's problem takes.
class MergedFilters {
 public:
  MergedFilters(const Layer& layer, const Tensor& weight)
      : call_(layer.call), p_(layer.p), weight_(weight), merged_(weight) {
    if (p_.merged == 1) return;
    Shape shape = shape_of(weight);
    shape[1] *= p_.merged;
    merged_ = call_.keep_alive(empty_images(call_, shape, dtype_of(weight), true));
  }

  const Tensor& for_reading() const {
    if (p_.merged == 1) return merged_;
    fill_with_zeros(call_.gpu(), call_.buffer(merged_), merged_.numel());
    call_.copy_into(diagonal(), blocks_of(weight_, 0));
    return merged_;
  }

  // Follow the writes with publish().
  const Tensor& for_writing() const { return merged_; }

  void publish() const {
    if (p_.merged > 1) call_.copy_into(blocks_of(weight_, 0), diagonal());
  }

 private:
  Tensor diagonal() const { return blocks_of(merged_, weight_.size(1)); }

  // [groups, blocks, filters, channels, taps...], where each block starts `shift` channels after the one before.
  Tensor blocks_of(const Tensor& tensor, int64_t shift) const {
    Shape sizes = shape_of(weight_), strides = strides_of(tensor);
    const int64_t filters = sizes[0] = p_.out_channels / p_.merged;
    sizes.insert(sizes.begin(), {p_.groups, p_.merged});
    strides.insert(strides.begin(), {p_.out_channels * strides[0], filters * strides[0] + shift * strides[1]});
    return view_of(tensor, sizes, strides);
  }

  Call& call_;
  const Problem& p_;
  Tensor weight_, merged_;
};

}  // namespace fastops::conv
