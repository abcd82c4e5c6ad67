#include "binding/call.h"
#include "render/render.h"

namespace fastops {
namespace {

using FourTensors = std::tuple<Tensor, Tensor, Tensor, Tensor>;

Shape shape_of_rays(const Call& call, const Tensor& density, const MaybeTensor& offsets) {
  call.require(density.dim() > 0 && (!offsets || offsets->numel() > 0), "a dimension of samples, and a first offset");
  Shape shape = shape_of(density);
  shape.pop_back();
  return offsets ? Shape{offsets->numel() - 1} : shape;
}

Rays rays_of(Call& call, const Tensor& density, const Tensor& color, const Tensor& step, const MaybeTensor& distance,
             const MaybeTensor& offsets) {
  const auto [rows, length] = call.as_rows(density);
  const int64_t samples = density.numel(), channels = call.as_rows(color).second;
  const DType dtype = dtype_of(density);
  return {.density = call.contiguous(density, samples),
          .color = call.contiguous(color, samples * channels, dtype),
          .step = call.contiguous(step, samples, dtype),
          .distance = call.contiguous(distance, samples, dtype),
          .offsets = offsets ? call.indices(*offsets, offsets->numel()) : Buffer{},
          .count = offsets ? larger(offsets->numel() - 1, 0) : rows,
          .length = length,
          .samples = samples,
          .channels = channels};
}

FourTensors volume_render(Tensor density, Tensor color, Tensor step, MaybeTensor distance, MaybeTensor offsets) {
  Call call("volume_render", density);
  const Rays rays = rays_of(call, density, color, step, distance, offsets);
  const DType dtype = dtype_of(density);
  Shape shape = shape_of_rays(call, density, offsets);
  Tensor depth = call.empty(shape, dtype), opacity = call.empty(shape, dtype);
  shape.push_back(rays.channels);
  Tensor blended = call.empty(shape, dtype), weights = call.empty(shape_of(density), dtype);
  render_forward(call.gpu(), rays,
                 {call.buffer(blended), call.buffer(depth), call.buffer(opacity), call.buffer(weights)});
  return {blended, depth, opacity, weights};
}

FourTensors volume_render_backward(Tensor density, Tensor color, Tensor step, MaybeTensor distance, MaybeTensor offsets,
                                   MaybeTensor grad_pixel, MaybeTensor grad_depth, MaybeTensor grad_opacity,
                                   MaybeTensor grad_weights, bool wants_density, bool wants_color, bool wants_step,
                                   bool wants_distance) {
  Call call("volume_render_backward", density);
  const Rays rays = rays_of(call, density, color, step, distance, offsets);
  const DType dtype = dtype_of(density);
  Tensor grad_density = call.empty_if(wants_density, shape_of(density), dtype);
  Tensor grad_color = call.empty_if(wants_color, shape_of(color), dtype);
  Tensor grad_step = call.empty_if(wants_step, shape_of(density), dtype);
  Tensor grad_distance = call.empty_if(wants_distance, shape_of(density), dtype);
  render_backward(call.gpu(), {.rays = rays,
                               .upstream = {.color = call.contiguous(grad_pixel, rays.count * rays.channels, dtype),
                                            .depth = call.contiguous(grad_depth, rays.count, dtype),
                                            .opacity = call.contiguous(grad_opacity, rays.count, dtype),
                                            .weights = call.contiguous(grad_weights, rays.samples, dtype)},
                               .grad_density = call.buffer(grad_density),
                               .grad_color = call.buffer(grad_color),
                               .grad_step = call.buffer(grad_step),
                               .grad_distance = call.buffer(grad_distance),
                               .marks = call.workspace(mark_values(rays), DType::f64)});
  return {grad_density, grad_color, grad_step, grad_distance};
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("volume_render", TORCH_BOX(&volume_render));
  library.impl("volume_render_backward", TORCH_BOX(&volume_render_backward));
}

}  // namespace fastops
