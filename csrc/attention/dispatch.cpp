// From a call's dtype and modifiers to its unit.
#include "attention/units.h"

namespace fastops::attention {
namespace {

template <typename Visit>
void with_half_unit(const Params& p, Visit&& visit) {
  with_half_type(p.dtype,
                 [&](auto type) { p.is_modified() ? visit(type, std::true_type{}) : visit(type, std::false_type{}); });
}

template <typename Visit>
void with_unit(const Params& p, Visit&& visit) {
  if (p.dtype != DType::f32) return with_half_unit(p, visit);
  p.allow_tf32 ? visit(Tf32{}, std::true_type{}) : visit(float{}, std::true_type{});
}

void find_row_terms(const Gpu& gpu, const BackwardParams& p) {
  prepare_backward(gpu, p);
  if (drifts(p.dtype, p.sequences.keys))
    (p.is_modified() ? launch_delta_sm80<f16, true> : launch_delta_sm80<f16, false>)(gpu, p);
}

}  // namespace

void forward_sm90(const Gpu& gpu, const Params& p) {
  if (p.bias.data) tile_bias(gpu, p, false);
  with_half_unit(p, [&]<typename T>(T, auto modified) { launch_forward_sm90<T, modified.value>(gpu, p); });
}

void forward_sm80(const Gpu& gpu, const Params& p) {
  with_unit(p, [&]<typename T>(T, auto modified) { launch_forward_sm80<T, modified.value>(gpu, p); });
}

void backward_sm90(const Gpu& gpu, const BackwardParams& p) {
  if (p.bias.data) tile_bias(gpu, p, true);
  find_row_terms(gpu, p);
  with_half_unit(p, [&]<typename T>(T, auto modified) { launch_backward_sm90<T, modified.value>(gpu, p); });
  finish_query_gradient(gpu, p);
  if (p.grad_bias.data) untile_bias_gradient(gpu, p);
}

void backward_sm80(const Gpu& gpu, const BackwardParams& p) {
  find_row_terms(gpu, p);
  with_unit(p, [&]<typename T>(T, auto modified) { launch_backward_sm80<T, modified.value>(gpu, p); });
  if (p.grad_q_sums) finish_query_gradient(gpu, p);
}

}  // namespace fastops::attention
