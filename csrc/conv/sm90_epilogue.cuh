// A warpgroup's 64 channels by 256 pixels, on their way to y.
//
// A thread holds two channels, so the bias is two values and the moments need only two shuffles. Each 8 KB of pixels is
// transposed into shared memory, by stmatrix if they are half types, and stored by TMA, which clips them.
#pragma once

#include "common/ptx/sm90.cuh"
#include "common/reduce.cuh"
#include "conv/moments.cuh"
#include "conv/sm90.cuh"

namespace fastops::conv {

constexpr int kPatchPixels = 256;
using PatchResults = float[kPatchPixels / 2];

template <typename T>
class PatchWriter {
 public:
  // A box has as many pixels as channels: one of 64 half values, or two of 32 floats side by side.
  static constexpr int kSide = kPanelRowBytes / sizeof(T), kBoxes = 64 / kSide;
  using Panels = SharedTile<f16, 64, kPanelCols>[2];

  FASTOPS_DEVICE PatchWriter(const Problem& p, const Patches& patches, const TensorMap& map, Panels& panels,
                             int barrier)
      : p_(p), patches_(patches), map_(map), panels_(panels), barrier_(barrier) {}

  FASTOPS_DEVICE void write(PatchResults& results, uint32_t patch, int group, int first_channel) const {
    const Pixel corner = patches_.corner(patch);
    const int channel = first_channel + 16 * warp() + accumulator_row(0);  // and the one 8 further
    if (p_.bias) add_bias(results, group, channel);
    if (!p_.moments) return store<false>(results, corner, group, first_channel, nullptr);

    PivotedSums<float> sums[2];
    FASTOPS_UNROLL
    for (int half = 0; half < 2; ++half)
      sums[half] = {widen(narrow<T>(__shfl_sync(kAllLanes, results[2 * half], lane() / 4 * 4)))};
    const int count = patches_.pixels_from(corner);
    if (count < kPatchPixels) replace_missing(results, corner, sums);
    store<true>(results, corner, group, first_channel, sums);
    FASTOPS_UNROLL
    for (int half = 0; half < 2; ++half) {
      sums[half].sum = reduce_lanes<Sum>(sums[half].sum, 4);
      sums[half].squares = reduce_lanes<Sum>(sums[half].squares, 4);
      if (lane() % 4 == 0 && channel + 8 * half < p_.out_channels)
        sums[half].write(p_.moments, patch, p_.groups * p_.out_channels, group * p_.out_channels + channel + 8 * half,
                         count);
    }
  }

  // Shared memory must outlive the stores that read it.
  FASTOPS_DEVICE void finish() const { ptx::await_store_reads<0>(); }

 private:
  static FASTOPS_DEVICE int warp() { return threadIdx.x / kWarpSize % 4; }
  static FASTOPS_DEVICE int lane() { return threadIdx.x % kWarpSize; }

  FASTOPS_DEVICE void add_bias(PatchResults& results, int group, int channel) const {
    const auto bias = Vec<float, 2>::from([&](int half) {
      return read<float>(p_.bias, group * p_.out_channels + smaller(channel + 8 * half, p_.out_channels - 1));
    });
    FASTOPS_UNROLL
    for (int i = 0; i < kPatchPixels / 2; ++i) results[i] += bias[i / 2 % 2];
  }

  // Pixels past the end take the pivot's value, and so add nothing to the sums.
  FASTOPS_DEVICE void replace_missing(PatchResults& results, const Pixel& corner,
                                      const PivotedSums<float>* sums) const {
    uint64_t missing = 0;
#pragma unroll 1
    for (int bit = 0; bit < 64; ++bit)
      missing |= uint64_t{!patches_.has(corner + patches_.within(accumulator_col(bit / 2 * 4 + bit % 2)))} << bit;
    FASTOPS_UNROLL
    for (int i = 0; i < kPatchPixels / 2; ++i) {
      if (missing >> (i / 4 * 2 + i % 2) & 1) results[i] = sums[i / 2 % 2].pivot;
    }
  }

  // Sixteen pixels, from the `pixel`-th of a panel on.
  FASTOPS_DEVICE void stage(const Packed<T, 8>& values, int panel, int pixel) const {
    if constexpr (is_half<T>) {
      const uint32_t place =
          ptx::shared_address(panels_[0].at(lane() / 16 * 8 + lane() % 8, 16 * warp() + lane() / 8 % 2 * 8));
      ptx::store_matrices_transposed(place + panel * kSquarePanelBytes + pixel * kPanelRowBytes, values.words);
    } else {
      float* box = reinterpret_cast<float*>(&panels_[panel]) + warp() / 2 * kSide * kSide;
      each_index<8>([&](int i) {
        const int row = accumulator_col(i), col = warp() % 2 * 16 + accumulator_row(i);
        box[(pixel + row) * kSide + (col ^ row % 8 * 4)] = values.get(i);
      });
    }
  }

  template <bool kWithMoments>
  FASTOPS_DEVICE void store(const PatchResults& results, const Pixel& corner, int group, int first_channel,
                            PivotedSums<float>* sums) const {
    const bool is_leader = threadIdx.x % kWarpgroupSize == 0;
    FASTOPS_UNROLL
    for (int panel = 0; panel < kPatchPixels / kSide; ++panel) {
      if (is_leader) ptx::await_store_reads<1>();
      ptx::wait_at_barrier(barrier_, kWarpgroupSize);
      FASTOPS_UNROLL
      for (int pixel = 0; pixel < kSide; pixel += 16) {
        const auto rounded =
            pack<T>(Vec<float, 8>::from([&](int i) { return results[(kSide * panel + pixel) / 2 + i]; }));
        stage(rounded, panel % 2, pixel);
        if constexpr (kWithMoments) {
          FASTOPS_UNROLL
          for (int i = 0; i < 8; ++i) sums[i / 2 % 2].add(rounded.unpack()[i]);
        }
      }
      ptx::publish_shared_writes();
      ptx::wait_at_barrier(barrier_, kWarpgroupSize);
      if (is_leader) {
        each_index<kBoxes>([&](int box) {
          const Coordinates5 at =
              coordinates(first_channel + box * kSide, corner + patches_.within(kSide * panel), group);
          const void* source = panels_[panel % 2].at(box * kSide, 0);
          is_5d(p_) ? ptx::tma_store_5d(map_, at, source) : ptx::tma_store(map_, at.inner, source);
        });
        ptx::commit_stores();
      }
    }
  }

  const Problem& p_;
  const Patches& patches_;
  const TensorMap& map_;
  Panels& panels_;
  int barrier_;
};

}  // namespace fastops::conv
