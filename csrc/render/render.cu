// thickness[i] = density[i] * step[i]
// weight[i]    = exp(-sum of the thickness before i) * (1 - exp(-thickness[i]))
// color, depth, opacity = sum of weight[i] * (color[i], distance[i], 1)
//
// A warp owns a ray and walks it in stretches of 32 samples, one to a lane. Bound by memory: each value crosses it
// once.
#include "render/render.h"

#include "common/memory.cuh"
#include "common/offsets.cuh"
#include "common/reduce.cuh"
#include "common/runtime/launch.cuh"
#include "common/scan.cuh"

namespace fastops {

constexpr int kRaysPerBlock = 4, kThreads = kRaysPerBlock * kWarpSize, kBlocksPerMultiprocessor = 8;
constexpr int kChannelsAtOnce = 4;

// The sums over a ray's earlier stretches. As doubles, they lose nothing on a long ray.
struct Mark {
  double thickness, distance;
};

template <typename A>
struct Sample {
  A density, step, distance, weight;
  A light_after;  // the share of light that passes this sample and all before it
};

FASTOPS_DEVICE int64_t ray_of_this_warp() { return int64_t{blockIdx.x} * kRaysPerBlock + threadIdx.y; }

FASTOPS_DEVICE Span samples_of(const Rays& rays, int64_t ray) {
  if (rays.offsets) return checked_span(rays.offsets, ray, rays.count, rays.samples);
  return {ray * rays.length, (ray + 1) * rays.length};
}

template <typename T>
FASTOPS_DEVICE Accumulator<T> value_or_zero(Buffer buffer, int64_t index, bool exists = true) {
  return widen(buffer && exists ? buffer.as<T>()[index] : T{});
}

template <typename T, typename A>
FASTOPS_DEVICE void write_if_wanted(Buffer buffer, int64_t index, A value) {
  if (buffer) buffer.as<T>()[index] = narrow<T>(value);
}

// Up to kChannelsAtOnce colours of one sample or ray, from `first` on.
template <typename T>
FASTOPS_DEVICE auto colors_of(Buffer colors, int64_t index, int64_t channels, int64_t first, bool exists = true) {
  return Vec<Accumulator<T>, kChannelsAtOnce>::from(
      [&](int i) { return value_or_zero<T>(colors, index * channels + first + i, exists && first + i < channels); });
}

// Gives each lane its sample of one stretch, and moves `mark` past the stretch. Beyond the ray's end is empty space.
template <typename T, typename A = Accumulator<T>>
FASTOPS_DEVICE Sample<A> advance(const Rays& rays, int64_t index, bool exists, Mark& mark) {
  Sample<A> sample{.density = value_or_zero<T>(rays.density, index, exists),
                   .step = value_or_zero<T>(rays.step, index, exists),
                   .distance = value_or_zero<T>(rays.distance, index, exists)};
  const A own = sample.density * sample.step;
  const Scanned<A> thickness = scan_lanes(own);
  const A light_before = exp(-A(mark.thickness + thickness.before));
  sample.weight = exists ? light_before * -expm1(-own) : A(0);
  sample.light_after = light_before * exp(-own);
  mark.thickness += thickness.total;
  if (!rays.distance) {
    const Scanned<A> steps = scan_lanes(sample.step);
    sample.distance = exists ? A(mark.distance + (steps.before + sample.step / 2)) : A(0);
    mark.distance += steps.total;
  }
  return sample;
}

// More than kChannelsAtOnce channels take several walks.
template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor) render_forward_kernel(Rays rays, Rendered out) {
  using A = Accumulator<T>;
  const int64_t ray = ray_of_this_warp();
  if (ray >= rays.count) return;
  const auto [begin, end] = samples_of(rays, ray);

  for (int64_t channel = 0; channel < larger(rays.channels, 1); channel += kChannelsAtOnce) {
    Vec<A, kChannelsAtOnce> color = {};
    A depth = 0;
    Mark mark = {};
#pragma unroll 1
    for (int64_t start = begin; start < end; start += kWarpSize) {
      const int64_t index = start + threadIdx.x;
      const auto own_color = colors_of<T>(rays.color, index, rays.channels, channel, index < end);
      const Sample<A> sample = advance<T>(rays, index, index < end, mark);
      color += own_color * sample.weight;
      depth += sample.distance * sample.weight;
      if (index < end && channel == 0) write_if_wanted<T>(out.weights, index, sample.weight);
    }
    color = color.map([](A value) { return reduce_lanes<Sum>(value); });
    depth = reduce_lanes<Sum>(depth);
    if (threadIdx.x == 0) {
      store(out.color.as<T>() + ray * rays.channels + channel, color,
            smaller(rays.channels - channel, kChannelsAtOnce));
      write_if_wanted<T>(out.depth, ray, depth);
      write_if_wanted<T>(out.opacity, ray, -expm1(-A(mark.thickness)));  // The weights' sum telescopes to this.
    }
  }
}

// worth[i]          = d loss / d weight[i], through the colour, the depth and the weight itself
// grad_thickness[i] = worth[i] * light_after[i] - sum of worth * weight behind i + grad_opacity * (1 - opacity)
//
// A first walk leaves a mark at each stretch. The second goes backwards, with the lanes reversed for the sums behind a
// sample: taking them as a total minus a prefix would cancel where the light has run out.
template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor) render_backward_kernel(RenderBackwardParams p) {
  using A = Accumulator<T>;
  const Rays& rays = p.rays;
  const int64_t ray = ray_of_this_warp();
  if (ray >= rays.count) return;
  const auto [begin, end] = samples_of(rays, ray);

  Mark* marks = p.marks.as<Mark>() + begin / kWarpSize + ray;
  Mark mark = {};
  int64_t start = begin;
  for (; start < end; start += kWarpSize, ++marks) {
    if (threadIdx.x == 0) *marks = mark;
    advance<T>(rays, start + threadIdx.x, start + threadIdx.x < end, mark);
  }
  __syncwarp();

  const auto sum_behind = [](A value, double& of_later_stretches) {
    const auto mirrored = [](A own) { return __shfl_xor_sync(kAllLanes, own, kWarpSize - 1); };
    const Scanned<A> sums = scan_lanes(mirrored(value));
    const A behind = A(of_later_stretches + mirrored(sums.before));
    of_later_stretches += sums.total;
    return behind;
  };
  const A grad_depth = value_or_zero<T>(p.upstream.depth, ray);
  const A through_opacity = value_or_zero<T>(p.upstream.opacity, ray) * exp(-A(mark.thickness));
  double later_worth = 0, later_weight = 0;
  while (start > begin) {
    start -= kWarpSize;
    const int64_t index = start + threadIdx.x;
    const bool exists = index < end;
    A worth = value_or_zero<T>(p.upstream.weights, index, exists);
    const Sample<A> sample = advance<T>(rays, index, exists, mark = *--marks);
    if (p.upstream.depth) worth += grad_depth * sample.distance;
    for (int64_t channel = 0; channel < rays.channels && exists; channel += kChannelsAtOnce) {
      const auto grad_color = colors_of<T>(p.upstream.color, ray, rays.channels, channel);
      worth += (grad_color * colors_of<T>(rays.color, index, rays.channels, channel)).sum();
      if (!p.grad_color) continue;
      store(p.grad_color.as<T>() + index * rays.channels + channel, grad_color * sample.weight,
            smaller(rays.channels - channel, kChannelsAtOnce));
    }
    const A grad_thickness =
        worth * sample.light_after - sum_behind(worth * sample.weight, later_worth) + through_opacity;
    A grad_step = grad_thickness * sample.density;
    if (p.grad_step && !rays.distance)
      grad_step += grad_depth * (sum_behind(sample.weight, later_weight) + sample.weight / 2);
    if (exists) {
      write_if_wanted<T>(p.grad_density, index, grad_thickness * sample.step);
      write_if_wanted<T>(p.grad_step, index, grad_step);
      write_if_wanted<T>(p.grad_distance, index, grad_depth * sample.weight);
    }
  }
}

static LaunchShape warp_per_ray(const Rays& rays) {
  return {.blocks = ceil_div(rays.count, kRaysPerBlock), .threads = kWarpSize, .thread_rows = kRaysPerBlock};
}

void render_forward(const Gpu& gpu, const Rays& rays, const Rendered& out) {
  with_float_type(rays.density.dtype,
                  [&]<typename T>(T) { launch(render_forward_kernel<T>, gpu, warp_per_ray(rays), rays, out); });
}

void render_backward(const Gpu& gpu, const RenderBackwardParams& p) {
  with_float_type(p.rays.density.dtype,
                  [&]<typename T>(T) { launch(render_backward_kernel<T>, gpu, warp_per_ray(p.rays), p); });
}

}  // namespace fastops
