// w[split, k, r, s, c] = sum over the split's pixels of y[.., k] * x[.. at tap (r, s), c], on the wgmma pipeline.
//
// A stage is a patch of as many pixels as a panel has channels, which is the depth of both operands. A *column* is one
// tap and one panel of input channels. This is what the kernels share: a block's tile, and the loads of its stages.
// Bound by the tensor cores: 2 * pixels * out_channels * taps * in_channels operations.
#pragma once

#include "conv/sm90.cuh"

namespace fastops::conv {

struct WgradJob {
  Problem p;
  Patches patches;
  bool is_sliding;
  int splits;

  constexpr bool is_tf32() const { return p.dtype == DType::f32; }
  constexpr int depth() const { return is_tf32() ? 32 : 64; }
  constexpr int channel_blocks() const { return ceil_div(p.in_channels, depth()); }
  constexpr int columns() const { return p.taps() * channel_blocks(); }
  constexpr int x_boxes() const { return is_sliding ? 3 : 256 / depth(); }
  constexpr int column_tiles() const {
    return is_sliding ? p.planes.taps * channel_blocks() : ceil_div(columns(), x_boxes());
  }
  constexpr int filters_per_tile() const { return is_sliding || (is_tf32() && p.out_channels <= 64) ? 64 : 128; }
  constexpr int filter_tiles() const { return ceil_div(p.out_channels, filters_per_tile()); }
  constexpr int64_t tiles() const { return int64_t{p.groups} * column_tiles() * filter_tiles(); }
  // Two whole tiles of filters make a cluster, which shares x.
  constexpr int cluster() const { return p.out_channels % (2 * filters_per_tile()) == 0 ? 2 : 1; }
  constexpr int halo() const { return is_sliding ? 2 : 0; }
  constexpr int x_box_bytes() const { return (depth() + halo() * patches.row_pitch()) * kPanelRowBytes; }
};

struct WgradMaps {
  TensorMap x, y;
};

template <typename T, int kFilters, bool kSliding = false>
class WgradTile {
 public:
  static constexpr int kDepth = kPanelRowBytes / sizeof(T), kPanelBytes = kDepth * kPanelRowBytes;
  static constexpr int kBoxes = kSliding ? 3 : 256 / kDepth, kStages = 4;

  struct Stage {
    char y[kFilters / kDepth][kPanelBytes], x[kBoxes][(kSliding ? 2 : 1) * kPanelBytes];
  };

  // The tiles of one split run side by side, and share its pixels in L2.
  FASTOPS_DEVICE explicit WgradTile(const WgradJob& job)
      : job_(job),
        p_(job.p),
        matrix_(blockIdx.x / uint32_t(job.column_tiles() * job.filter_tiles())),
        column_tile_(blockIdx.x / job.filter_tiles() % job.column_tiles()),
        first_filter_(blockIdx.x % job.filter_tiles() * kFilters),
        y_panels_(ceil_div(smaller(p_.out_channels - first_filter_, kFilters), kDepth)),
        split_(job.patches, job.splits, uint32_t(matrix_) / p_.groups) {}

 protected:
  struct Column {
    int plane, row, col, channel;  // A plane past the last tap marks a column that does not exist.
  };

  // In the sliding tile, each box holds a column for each vertical tap.
  FASTOPS_DEVICE Column column(int box, int vertical_tap = 0) const {
    const unsigned index = kSliding ? column_tile_ : column_tile_ * kBoxes + box, tap = index / job_.channel_blocks();
    const int channel = index % job_.channel_blocks() * kDepth;
    if (kSliding) return {int(tap), vertical_tap, box, channel};
    const unsigned line = tap / p_.cols.taps;
    return {int(line / p_.rows.taps), int(line % p_.rows.taps), int(tap % p_.cols.taps), channel};
  }

  FASTOPS_DEVICE int box_count() const {
    return kSliding ? kBoxes : smaller(job_.columns() - column_tile_ * kBoxes, kBoxes);
  }

  // Where a column's results begin, in the tile's `filter`-th filter.
  FASTOPS_DEVICE float* results_of(const Column& place, int filter) const {
    const int tap = (place.plane * p_.rows.taps + place.row) * p_.cols.taps + place.col;
    const int64_t among_all = int64_t{matrix_} * p_.out_channels + first_filter_ + filter;
    return static_cast<float*>(p_.w.data) + among_all * p_.filter_size() + tap * p_.in_pitch() + place.channel;
  }

  // For one thread. Panels that do not exist keep stale values, which reach only results that are never stored.
  template <typename Pipeline>
  FASTOPS_DEVICE void produce(Pipeline& pipeline, const WgradMaps& maps) const {
    if (job_.cluster() > 1) return is_5d(p_) ? load<true, 2>(pipeline, maps) : load<false, 2>(pipeline, maps);
    is_5d(p_) ? load<true, 1>(pipeline, maps) : load<false, 1>(pipeline, maps);
  }

  const WgradJob& job_;
  const Problem& p_;
  int matrix_;  // split * groups + group
  int column_tile_, first_filter_, y_panels_;
  Split split_;

 private:
  // One thread is slow, so every choice is made outside the loop. Of a pair, each block loads every other box of x.
  template <bool k5d, int kCluster, typename Pipeline>
  FASTOPS_DEVICE void load(Pipeline& pipeline, const WgradMaps& maps) const {
    constexpr int kMine = ceil_div(kBoxes, kCluster);
    const int rank = blockIdx.x % kCluster, count = box_count(), group = uint32_t(matrix_) % p_.groups;
    const int bytes = y_panels_ * kPanelBytes + count * job_.x_box_bytes();
    Column shifts[kMine];
    each_index<kMine>([&](int i) FASTOPS_INLINE {
      const Column tap = column(kCluster * i + rank);
      shifts[i] = {p_.planes.at(0, tap.plane), p_.rows.at(0, tap.row), p_.cols.at(0, tap.col), tap.channel};
    });
    typename Pipeline::Producer producer{pipeline, kCluster};
    Pixel corner = job_.patches.corner(split_.first);
#pragma unroll 1
    for (int step = 0; step < split_.count; ++step, corner = job_.patches.after(corner)) {
      producer.fill(bytes, [&](Stage& stage, ptx::Mbarrier& full) FASTOPS_INLINE {
        each_index<kFilters / kDepth>([&](int i) FASTOPS_INLINE {
          if (i < y_panels_)
            load_box<k5d>(false, 0, stage.y[i], maps.y, coordinates(first_filter_ + kDepth * i, corner, group), full);
        });
        each_index<kMine>([&](int i) FASTOPS_INLINE {
          const Pixel source{corner.image, corner.row * p_.rows.stride + shifts[i].row,
                             corner.col * p_.cols.stride + shifts[i].col,
                             corner.plane * p_.planes.stride + shifts[i].plane};
          if (const int box = kCluster * i + rank; box < count)
            load_box<k5d>(kCluster > 1, blockIdx.x, stage.x[box], maps.x, coordinates(shifts[i].channel, source, group),
                          full);
        });
      });
    }
    producer.finish();
  }
};

template <typename Kernel>
LaunchShape wgrad_shape(const WgradJob& job) {
  return {.blocks = job.tiles() * job.splits,
          .threads = Kernel::kThreads,
          .shared_bytes = sizeof(typename Kernel::Pipeline),
          .cluster = job.cluster(),
          .starts_early = true};
}

void launch_tf32_wgrad(const Gpu& gpu, const WgradJob& job, const WgradMaps& maps);

}  // namespace fastops::conv
