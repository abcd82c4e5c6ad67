// y = f(x + bias), and its gradient.
#include "common/map.cuh"
#include "elementwise/curves.cuh"

namespace fastops {

template <typename A, bool kBackward>
struct Activate {
  static constexpr bool kChooses = true;
  CurveKind kind;
  A alpha, threshold;

  explicit Activate(Curve curve) : kind(curve.kind), alpha(curve.alpha), threshold(curve.threshold) {}

  // The inputs are x and perhaps a bias, after the upstream gradient if there is one.
  template <typename Visit>
  FASTOPS_DEVICE void choose(Visit&& visit) const {
    with_curve(kind, alpha, threshold, [&](auto curve) FASTOPS_INLINE {
      if constexpr (kBackward) {
        // A derivative of zero also stops an infinite gradient, as in PyTorch.
        visit([=](A grad_y, auto... addends) {
          const A derivative = curve((addends + ...)).derivative;
          return derivative == 0 ? derivative : grad_y * derivative;
        });
      } else {
        visit([=](auto... addends) { return curve((addends + ...)).value; });
      }
    });
  }
};

template <bool kBackward, typename... Operands>
static void run(const Gpu& gpu, Curve curve, const Shape& shape, const std::optional<Strided>& bias, const Strided& out,
                const Operands&... inputs) {
  with_float_type(out.buffer.dtype, [&]<typename T>(T) {
    const Activate<Accumulator<T>, kBackward> function(curve);
    if (bias) return launch_map<MapTypes<T>>(gpu, shape, function, out, inputs..., *bias);
    launch_map<MapTypes<T>>(gpu, shape, function, out, inputs...);
  });
}

void activate(const Gpu& gpu, Curve curve, const Shape& shape, const Strided& y, const Strided& x,
              const std::optional<Strided>& bias) {
  run<false>(gpu, curve, shape, bias, y, x);
}

void activate_backward(const Gpu& gpu, Curve curve, const Shape& shape, const Strided& grad_x, const Strided& grad_y,
                       const Strided& x, const std::optional<Strided>& bias) {
  run<true>(gpu, curve, shape, bias, grad_x, grad_y, x);
}

}  // namespace fastops
