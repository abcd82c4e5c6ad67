// Backward for a network so wide and deep that the sums of its weights' gradients would not stay in L2. These kernels
// leave the operands of those products in memory: one runs forward again, and one carries the gradient back.
//
// As in forward, a warp takes 32 rows through the layers in its registers. Bound by memory.
#include "narrow_mlp/warp_strips.cuh"

namespace fastops::narrow_mlp::sm80 {

// A strip's place in one layer of a buffer of hidden values. It is always whole.
template <typename T>
struct StripPlace {
  using Rows = Strip<T, kMaxWidth>;
  T* corner;

  FASTOPS_DEVICE StripPlace(Buffer layers, const Params& p, int depth, int64_t row)
      : corner(layers.as<T>() + (depth * round_up(p.rows, kBlockRows) + row) * kMaxWidth) {}

  FASTOPS_DEVICE T* piece(int i) const { return corner + Rows::row_of(i) * kMaxWidth + Rows::col_of(i); }

  FASTOPS_DEVICE void store(const Rows& rows) const {
    Rows::each([&](int i) { store_aligned(piece(i), rows.pieces[i]); });
  }
};

// ReLU's derivative shows in its values. For any other activation this stores what it gets, and the second kernel puts
// the values in its place.
template <typename T>
__global__ void __launch_bounds__(kStripThreads) hidden_kernel(const __grid_constant__ Params p, Buffer hidden) {
  if constexpr (ptx::kHasSm80) {
    WarpStrips<T, kMaxWidth> rows(PackedLayer<T>(p, 0).weight);
    const int last = p.network.depth - 2;  // of the hidden layers
    const bool is_relu = p.network.activation == Activation::relu;
    rows.load(p.x, p.rows, p.network.layers[0].inputs);
#pragma unroll 1
    for (int depth = 0; depth <= last; ++depth) {
      rows.multiply(depth < last ? PackedLayer<T>(p, depth + 1).weight : nullptr, PackedLayer<T>(p, depth).bias);
      if (is_relu) rows.activate(Activation::relu);
      rows.each([&](auto& strip, int64_t row) FASTOPS_INLINE { StripPlace<T>(hidden, p, depth, row).store(strip); });
      if (!is_relu) rows.activate(p.network.activation);
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(kStripThreads)
    hidden_gradients_kernel(const __grid_constant__ Params p, Buffer hidden, Buffer grad_hidden) {
  if constexpr (ptx::kHasSm80) {
    using Rows = Strip<T, kMaxWidth>;
    const int last = p.network.depth - 1;
    WarpStrips<T, kMaxWidth> grads(PackedLayer<T>(p, last).transposed);
    grads.load(p.y, p.rows, p.network.layers[last].outputs);
#pragma unroll 1
    for (int depth = last - 1; depth >= 0; --depth) {
      ptx::prefetch_range(StripPlace<T>(hidden, p, depth, grads.first_row).corner, kWarpRows * kMaxWidth * sizeof(T),
                          threadIdx.x % kWarpSize, kWarpSize);
      grads.multiply(depth > 0 || p.grad_x ? PackedLayer<T>(p, depth).transposed : nullptr);
      grads.each([&](Rows& grad, int64_t row) FASTOPS_INLINE {
        const StripPlace<T> values(hidden, p, depth, row);
        Rows z;
        Rows::each([&](int i) {
          z.pieces[i] = ptx::load_evicting_first(reinterpret_cast<const Rows::Piece*>(values.piece(i)));
        });
        with_activation(p.network.activation, [&]<typename Function>(Function) FASTOPS_INLINE {
          Rows::each([&](int i) FASTOPS_INLINE {
            grad.pieces[i] = Rows::template mul_derivative<Function>(grad.pieces[i], z.pieces[i]);
            if (!std::is_same_v<Function, Relu>)
              store_aligned(values.piece(i), Rows::template activated<Function>(z.pieces[i]));
          });
        });
        StripPlace<T>(grad_hidden, p, depth, row).store(grad);
      });
    }
    if (!p.grad_x) return;
    grads.multiply(nullptr);
    grads.store(p.grad_x, p.rows, p.network.layers[0].inputs);
  }
}

void backward_to_hidden(const Gpu& gpu, const Params& p, Buffer hidden, Buffer grad_hidden) {
  with_half_type(p.x.dtype, [&]<typename T>(T) {
    const LaunchShape shape = WarpStrips<T, kMaxWidth>::launch_shape(p.rows);
    launch(hidden_kernel<T>, gpu, shape, p, hidden);
    launch(hidden_gradients_kernel<T>, gpu, shape, p, hidden, grad_hidden);
  });
}

}  // namespace fastops::narrow_mlp::sm80
