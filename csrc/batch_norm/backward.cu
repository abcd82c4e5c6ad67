// With n = (x - mean) * rsqrt(variance + eps) and g = grad_y * activation'(z), for each channel:
//   grad_bias = sum(g);  grad_weight = sum(g * n);  grad_x = (g - mean(g) - n * mean(g * n)) * scale
//
// In a group norm those means are over a group, with each channel's weight inside them.
//
// One pass takes the sums, and a second writes grad_x; both are mapped as in walk.cuh. Bound by memory: four reads and
// a write. Where g needs more than x and one gradient, the first pass stores it, as the residual's gradient too.
#include "batch_norm/gradient_sums.cuh"
#include "batch_norm/parts.cuh"

namespace fastops {

// A flat part of the activation stops even an infinite gradient, as in torch.
template <typename W, typename Values>
FASTOPS_DEVICE Values through_activation(const Normalization& norm, const Values& grad, const Values& z) {
  if (!norm.activation) return grad;
  return map_activated<W>(*norm.activation, z,
                          [&](int i, auto at) { return at.derivative == 0 ? 0 : at.derivative * grad[i]; });
}

// Calls body(place, x, grad), where the gradient may be wider than x.
template <From kFrom, typename W, typename Body>
FASTOPS_DEVICE void sweep_with_gradient(const W& walk, Body&& body, Buffer x, Buffer grad) {
  if constexpr (is_half<typename W::Element>) {
    const auto join = [&](Place place, const auto& values, const auto& low, const auto& high)
                          FASTOPS_INLINE { body(place, values, low + high); };
    if (grad.dtype == DType::f32) return walk.template sweep<kFrom>(join, x, WideHalf<0>{grad}, WideHalf<1>{grad});
  }
  walk.template sweep<kFrom>(body, x, grad);
}

template <typename W>
__global__ void __launch_bounds__(kWalkThreads, kResidentBlocks)
    sum_gradients_kernel(Normalization norm, WalkGrid grid, ChannelGradients p) {
  using Values = typename W::Values;
  const W walk(norm.shape, grid);
  const auto affine = Affine<W>::of(walk, norm);
  GradientSums<typename W::A, W::kChannels> sums{};
  const auto add = [&](Place place, const Values& x, const Values& g) {
    sums += {W::sum_by_channel(g, place), W::sum_by_channel(g * (x - affine.mean), place)};
  };
  const auto sum = [&](Place place, const Values& x, const Values& grad)
                       FASTOPS_INLINE { add(place, x, through_activation<W>(norm, grad, affine(x))); };
  const auto join_and_sum = [&](Place place, const Values& x, const Values& grad, const Values& other_grad,
                                const Values& y_or_residual) FASTOPS_INLINE {
    const Values z = p.y || p.signs.bytes ? y_or_residual : affine(x) + y_or_residual;
    const Values g = through_activation<W>(norm, grad + other_grad, z);
    walk.put(p.grad_z, place, g);
    add(place, x, g);
  };
  if (!W::kPlanar && p.signs.bytes) {
    walk.template sweep<From::end>(join_and_sum, norm.x, p.grad_y, p.other_grad_y, p.signs);
  } else if (p.grad_z) {
    walk.template sweep<From::end>(join_and_sum, norm.x, p.grad_y, p.other_grad_y, p.y ? p.y : norm.residual);
  } else {
    sweep_with_gradient<From::end>(walk, sum, norm.x, p.grad_y);
  }
  walk.leave_part(p.partial_sums, sums);
}

template <typename A>
__global__ void __launch_bounds__(kMergeThreads)
    merge_gradients_kernel(Normalization norm, ChannelGradients p, int64_t parts) {
  using Sums = GradientSums<A, 1>;
  const int64_t channels = norm.shape.channels;
  merge_parts<Sums>(p.partial_sums.as<A>(), parts, channels, [&](int64_t channel, const Sums& sums) {
    const A rstd = norm.groups ? 1 : rsqrt(read<A>(norm.variance, channel) + A(norm.eps));
    const A grad_weight = sums.centered[0] * rstd;
    if (p.grad_weight) write(p.grad_weight, channel, grad_weight);
    if (p.grad_bias) write(p.grad_bias, channel, sums.plain[0]);
    if (!p.through_statistics || norm.groups) return;
    const A share = (norm.weight ? read<A>(norm.weight, channel) : 1) * rstd / norm.shape.per_channel();
    p.through_statistics.as<A>()[channel] = sums.plain[0] * share;
    p.through_statistics.as<A>()[channels + channel] = grad_weight * rstd * share;
  });
}

template <typename W>
__global__ void __launch_bounds__(kWalkThreads, kResidentBlocks)
    input_gradient_kernel(Normalization norm, WalkGrid grid, Buffer grad, Buffer through_statistics, Buffer grad_x) {
  using A = typename W::A;
  using Values = typename W::Values;
  const W walk(norm.shape, grid);
  const auto rows = walk.template coefficients<5>([&](int64_t channel, int64_t statistic) {
    const auto terms = statistics_terms<A>(norm, through_statistics, statistic);
    const auto affine = Affine<W>::of_channel(norm, channel, statistic);
    return Vec<A, 5>{affine[0], affine[1], affine[2], terms[0], terms[1]};
  });
  const Affine<W> affine{rows[0], rows[1], rows[2]};
  const Values &offset = rows[3], &per_deviation = rows[4];
  const auto finish = [&](Place place, const Values& x, const Values& upstream) FASTOPS_INLINE {
    Values g = through_activation<W>(norm, upstream, affine(x)) * affine.scale;
    if (through_statistics) g -= (x - affine.mean) * per_deviation + offset;
    walk.put(grad_x, place, g);
  };
  sweep_with_gradient<From::start>(walk, finish, through_statistics || norm.activation ? norm.x : Buffer{}, grad);
}

void merge_gradients(const Gpu& gpu, const Normalization& norm, const ChannelGradients& p, int64_t parts) {
  if (!p.grad_weight && !p.grad_bias && (!p.through_statistics || norm.groups)) return;
  parts *= norm.shape.samples;
  launch(norm.x.dtype == DType::f64 ? merge_gradients_kernel<double> : merge_gradients_kernel<float>, gpu,
         merge_shape(parts, norm.shape.channels), norm, p, parts);
}

void batch_norm_gradients(const Gpu& gpu, const Normalization& norm, const ChannelGradients& p) {
  const bool is_empty = norm.shape.samples * norm.shape.per_channel() == 0;
  int64_t parts = 0;
  if ((p.grad_weight || p.grad_bias || p.through_statistics || p.grad_z) && !is_empty) {
    with_walk(gpu, norm.shape, norm.activation, {norm.x, norm.residual, p.grad_y, p.other_grad_y, p.y, p.grad_z},
              [&]<typename W>(W*, const WalkGrid& grid) {
                launch(sum_gradients_kernel<W>, gpu, grid.launch_shape(), norm, grid, p);
                parts = grid.slices;
              });
    if (norm.groups) merge_group_gradients(gpu, norm, p, parts);
  }
  merge_gradients(gpu, norm, p, parts);
  if (!p.grad_x || is_empty) return;

  Normalization rest = norm;
  if (p.grad_z) rest.activation.reset();
  const Buffer grad = p.grad_z ? p.grad_z : p.grad_y;
  with_walk(gpu, norm.shape, rest.activation, {norm.x, grad, p.grad_x}, [&]<typename W>(W*, const WalkGrid& grid) {
    const WalkGrid short_grid = grid.in_short_blocks(2);
    launch(input_gradient_kernel<W>, gpu, short_grid.launch_shape(), rest, short_grid, grad, p.through_statistics,
           p.grad_x);
  });
}

}  // namespace fastops
