#pragma once

#include "common/dtype.h"
#include "common/gpu.h"
#include "common/integer.h"

namespace fastops {

struct Rays {
  Buffer density, color, step;
  Buffer distance;  // absent: the middle of each step
  Buffer offsets;   // absent: every ray has `length` samples
  int64_t count, length, samples, channels;
};

// The results, or their gradients, of which any may be absent.
struct Rendered {
  Buffer color, depth, opacity, weights;
};

void render_forward(const Gpu& gpu, const Rays& rays, const Rendered& out);

struct RenderBackwardParams {
  Rays rays;
  Rendered upstream;
  Buffer grad_density, grad_color, grad_step, grad_distance;  // each may be absent
  Buffer marks;                                               // workspace: mark_values() float64s
};

// Two sums for each warp's worth of samples, of which a ray's last may be short.
inline int64_t mark_values(const Rays& rays) { return 2 * (rays.samples / kWarpSize + rays.count); }

void render_backward(const Gpu& gpu, const RenderBackwardParams& p);

}  // namespace fastops
