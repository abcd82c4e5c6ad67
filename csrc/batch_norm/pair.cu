// y = relu(norm(x) + norm(shortcut)), which ends a residual block whose shortcut has a norm of its own.
//
// The passes are those of forward.cu and backward.cu, on both inputs at once. Bound by memory: three tensors move in
// forward and ten in backward, where the norms apart would move five and twelve.
#include "batch_norm/gradient_sums.cuh"
#include "common/ptx/architecture.cuh"

namespace fastops {

template <typename W>
struct PairAffine {
  using Values = typename W::Values;

  Values mean, scale, shortcut_mean, shortcut_scale, bias;

  static FASTOPS_DEVICE PairAffine of(const W& walk, const NormPair& pair) {
    const auto rows = walk.template coefficients<5>([&](int64_t channel, int64_t statistic) {
      const auto main = Affine<W>::of_channel(pair.main, channel, statistic);
      const auto shortcut = Affine<W>::of_channel(pair.shortcut, channel, statistic);
      return Vec<typename W::A, 5>{main[0], main[1], shortcut[0], shortcut[1], main[2] + shortcut[2]};
    });
    return {rows[0], rows[1], rows[2], rows[3], rows[4]};
  }

  FASTOPS_DEVICE Values operator()(const Values& x, const Values& shortcut) const {
    return Values::from([&](int i) {
      return fma(x[i] - mean[i], scale[i], fma(shortcut[i] - shortcut_mean[i], shortcut_scale[i], bias[i]));
    });
  }
};

template <typename W>
__global__ void __launch_bounds__(kWalkThreads, kResidentBlocks)
    pair_forward_kernel(NormPair pair, WalkGrid grid, Buffer y) {
  const W walk(pair.main.shape, grid);
  const auto affine = PairAffine<W>::of(walk, pair);
  const auto finish = [&](Place place, const auto& x, const auto& shortcut) FASTOPS_INLINE {
    walk.put(y, place, affine(x, shortcut).map([](auto z) { return Relu::at(z).value; }));
  };
  walk.template sweep<From::end>(finish, pair.main.x, pair.shortcut.x);
}

// Before Hopper, the registers of two resident blocks would spill.
template <typename W>
__global__ void __launch_bounds__(kWalkThreads, ptx::kCapability >= 90 ? kResidentBlocks : 1)
    sum_pair_gradients_kernel(NormPair pair, WalkGrid grid, ChannelGradients p, Buffer shortcut_sums) {
  using Values = typename W::Values;
  using Sums = GradientSums<typename W::A, W::kChannels>;
  const W walk(pair.main.shape, grid);
  const auto affine = PairAffine<W>::of(walk, pair);
  typename W::PerChannel plain{}, centered{}, shortcut_centered{};
  const auto sum = [&](Place place, const Values& x, const Values& shortcut, const Values& grad,
                       const Values& other_grad) FASTOPS_INLINE {
    const Values z = affine(x, shortcut);
    const auto g = Values::from([&](int i) { return Relu::at(z[i]).derivative == 0 ? 0 : grad[i] + other_grad[i]; });
    plain += W::sum_by_channel(g, place);
    centered += W::sum_by_channel(g * (x - affine.mean), place);
    shortcut_centered += W::sum_by_channel(g * (shortcut - affine.shortcut_mean), place);
    walk.put(p.grad_z, place, g);
  };
  walk.template sweep<From::end>(sum, pair.main.x, pair.shortcut.x, p.grad_y, p.other_grad_y);
  walk.leave_part(p.partial_sums, Sums{plain, centered});
  walk.leave_part(shortcut_sums, Sums{plain, shortcut_centered});
}

template <typename W>
__global__ void __launch_bounds__(kWalkThreads, kResidentBlocks)
    pair_input_gradients_kernel(NormPair pair, WalkGrid grid, ChannelGradients main, ChannelGradients shortcut) {
  using A = typename W::A;
  using Values = typename W::Values;
  const W walk(pair.main.shape, grid);
  const auto rows = walk.template coefficients<8>([&](int64_t channel, int64_t statistic) {
    Vec<A, 8> numbers;
    const auto fill = [&](int first, const Normalization& norm, const ChannelGradients& p) FASTOPS_INLINE {
      const auto affine = Affine<W>::of_channel(norm, channel, statistic);
      const auto terms = statistics_terms<A>(norm, p.through_statistics, statistic);
      each_index<2>([&](int i) { numbers[first + i] = affine[i], numbers[first + 2 + i] = terms[i]; });
    };
    fill(0, pair.main, main), fill(4, pair.shortcut, shortcut);
    return numbers;
  });
  const auto finish = [&](Place place, const Values& x, const Values& other_x, const Values& g) FASTOPS_INLINE {
    const auto put = [&](int first, const Values& input, const ChannelGradients& p) FASTOPS_INLINE {
      const Values &mean = rows[first], &scale = rows[first + 1], &offset = rows[first + 2];
      Values grad = g * scale;
      if (p.through_statistics) grad -= (input - mean) * rows[first + 3] + offset;
      if (p.grad_x) walk.put(p.grad_x, place, grad);
    };
    put(0, x, main), put(4, other_x, shortcut);
  };
  walk.template sweep<From::start>(finish, pair.main.x, pair.shortcut.x, main.grad_z);
}

void norm_pair_forward(const Gpu& gpu, const NormPair& pair, Buffer y) {
  with_walk<false>(gpu, pair.main.shape, {}, {pair.main.x, pair.shortcut.x, y},
                   [&]<typename W>(W*, const WalkGrid& grid) {
                     const WalkGrid short_grid = grid.in_short_blocks(2);
                     launch(pair_forward_kernel<W>, gpu, short_grid.launch_shape(), pair, short_grid, y);
                   });
}

void norm_pair_gradients(const Gpu& gpu, const NormPair& pair, const ChannelGradients& main,
                         const ChannelGradients& shortcut) {
  if (pair.main.shape.per_channel() == 0)
    return merge_gradients(gpu, pair.main, main, 0), merge_gradients(gpu, pair.shortcut, shortcut, 0);
  const auto run = [&]<typename W>(W*, const WalkGrid& grid) {
    launch(sum_pair_gradients_kernel<W>, gpu, grid.launch_shape(), pair, grid, main, shortcut.partial_sums);
    merge_gradients(gpu, pair.main, main, grid.slices), merge_gradients(gpu, pair.shortcut, shortcut, grid.slices);
    if (!main.grad_x && !shortcut.grad_x) return;
    const WalkGrid short_grid = grid.in_short_blocks(2);
    launch(pair_input_gradients_kernel<W>, gpu, short_grid.launch_shape(), pair, short_grid, main, shortcut);
  };
  with_walk<false>(gpu, pair.main.shape, {}, {pair.main.x, pair.shortcut.x, main.grad_y, main.other_grad_y}, run);
}

}  // namespace fastops
