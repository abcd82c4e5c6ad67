#include "binding/channel_order.h"
#include "pool/pool.h"

namespace fastops {
namespace {

// The kernel, the stride, the padding and the dilation, each down and then across.
using Window = std::vector<int64_t>;

class PoolCall : public ChannelCall {
 public:
  using ChannelCall::ChannelCall;

  // The sizes of `images`, with other sides.
  Shape resized(const Tensor& images, int64_t height, int64_t width) const {
    require(images.dim() == 4, "four dimensions");
    return {images.size(0), images.size(1), height, width};
  }

  PoolShape pool_shape(const Shape& in, const Shape& out, const Window& window) const {
    require(window.size() == 8 && in[1] <= INT32_MAX, "a window of eight numbers, and fewer than 2^31 channels");
    require(in[2] * in[3] <= INT32_MAX && out[2] * out[3] <= INT32_MAX, "planes of fewer than 2^31 elements");
    const auto axis = [&](int i) {
      require(window[i] >= 0 && window[2 + i] > 0 && window[4 + i] >= 0 && window[6 + i] > 0, "a valid window");
      return PoolAxis{int(in[2 + i]),     int(out[2 + i]),    int(window[i]),
                      int(window[2 + i]), int(window[4 + i]), int(window[6 + i])};
    };
    return {channels_last ? in[0] : in[0] * in[1], channels_last ? in[1] : 1, axis(0), axis(1)};
  }

  // No kernel computes on bytes, so DType lacks them.
  Tensor empty_bytes(const Shape& shape) const {
    return allocate(shape.size(), shape.data(), strides_for(shape).data(), aoti_torch_dtype_uint8());
  }

  Winners winners(const Tensor& places, const Shape& sizes, const PoolShape& shape) {
    if (places.scalar_type() != ScalarType::Byte)
      return {.in_plane = in_order(places, sizes, DType::i64).as<int64_t>()};
    require(holds(places), "all tensors on one device");
    require(int64_t{shape.down.span()} * shape.across.span() <= kLargestByteWindow, "a window that a byte can number");
    auto* const bytes = static_cast<uint8_t*>(places.data_ptr());
    if (is_in_order(places, sizes)) return {.in_window = bytes};

    ScatteredWinners scattered{bytes};
    for (int place = 0; place < 4; ++place) {
      const int dim = channels_last && place > 0 ? place % 3 + 1 : place;
      scattered.sizes[place] = sizes[dim], scattered.strides[place] = places.stride(dim);
    }
    auto* const packed = static_cast<uint8_t*>(keep_alive(empty_bytes(sizes)).data_ptr());
    pack_winners(gpu(), scattered, packed, places.numel());
    return {.in_window = packed};
  }
};

std::tuple<Tensor, Tensor> max_pool2d(Tensor x, Window window, int64_t height, int64_t width, MaybeDType winner_dtype) {
  PoolCall call("max_pool2d", x);
  const Shape in = shape_of(x), out = call.resized(x, height, width);
  const PoolShape shape = call.pool_shape(in, out, window);
  Tensor y = call.empty_in_order(out, dtype_of(x));
  Tensor winners = winner_dtype == ScalarType::Byte ? call.empty_bytes(out)
                                                    : call.empty_in_order(out, DType::i64, winner_dtype.has_value());
  max_pool(call.gpu(), shape, call.in_order(x, in, dtype_of(x)), call.buffer(y),
           winner_dtype ? call.winners(winners, out, shape) : Winners{});
  return {y, winners};
}

Tensor max_pool2d_backward(Tensor grad, Tensor winners, Window window, int64_t height, int64_t width,
                           bool channels_last) {
  PoolCall call("max_pool2d_backward", grad, channels_last);
  const Shape in = call.resized(grad, height, width), out = shape_of(grad);
  const PoolShape shape = call.pool_shape(in, out, window);
  Tensor grad_x = call.empty_in_order(in, dtype_of(grad));
  max_pool_backward(call.gpu(), shape, call.in_order(grad, out, dtype_of(grad)), call.buffer(grad_x),
                    call.winners(winners, out, shape));
  return grad_x;
}

std::tuple<Tensor, Tensor> max_pool_before_norm(Tensor x, MaybeTensor weight, Window window, int64_t height,
                                                int64_t width) {
  PoolCall call("max_pool_before_norm", x, true);
  const Shape in = shape_of(x), out = call.resized(x, height, width);
  const PoolShape shape = call.pool_shape(in, out, window);
  Tensor y = call.empty_in_order(out, dtype_of(x)), winners = call.empty_bytes(out);
  max_pool(call.gpu(), shape, call.in_order(x, in, dtype_of(x)), call.buffer(y), call.winners(winners, out, shape),
           call.contiguous(weight, in[1], accumulator_of(dtype_of(x))));
  return {y, winners};
}

Tensor max_pool_before_norm_backward(Tensor grad, Tensor winners, Window window, Tensor x, MaybeTensor weight,
                                     Tensor mean, Tensor variance, double eps, Tensor grad_weight, Tensor grad_bias) {
  PoolCall call("max_pool_before_norm_backward", grad, true);
  const Shape in = shape_of(x), out = shape_of(grad);
  call.require(x.dim() == 4 && in == call.resized(grad, in[2], in[3]), "an input like the gradient, but for its sides");
  const PoolShape shape = call.pool_shape(in, out, window);
  const DType dtype = dtype_of(grad), accumulator = accumulator_of(dtype);
  const auto per_channel = [&](const MaybeTensor& tensor) { return call.side_operand(tensor, in[1], accumulator); };
  Tensor grad_x = call.empty_in_order(in, dtype);
  max_pool_backward(call.gpu(), shape, call.in_order(grad, out, dtype), call.buffer(grad_x),
                    call.winners(winners, out, shape),
                    {.x = call.in_order(x, in, dtype),
                     .weight = per_channel(weight),
                     .mean = per_channel(mean),
                     .variance = per_channel(variance),
                     .grad_weight = per_channel(grad_weight),
                     .grad_bias = per_channel(grad_bias),
                     .eps = eps,
                     .terms = call.workspace(3 * in[1], accumulator)});
  return grad_x;
}

Tensor avg_pool2d(Tensor x, Window window, int64_t height, int64_t width, int64_t divisor, bool counts_padding) {
  PoolCall call("avg_pool2d", x);
  const Shape in = shape_of(x), out = call.resized(x, height, width);
  Tensor y = call.empty_in_order(out, dtype_of(x));
  average_pool(call.gpu(), call.pool_shape(in, out, window), call.in_order(x, in, dtype_of(x)), call.buffer(y),
               {divisor, counts_padding});
  return y;
}

Tensor avg_pool2d_backward(Tensor grad, Window window, int64_t height, int64_t width, int64_t divisor,
                           bool counts_padding, bool channels_last) {
  PoolCall call("avg_pool2d_backward", grad, channels_last);
  const Shape in = call.resized(grad, height, width), out = shape_of(grad);
  Tensor grad_x = call.empty_in_order(in, dtype_of(grad));
  average_pool_backward(call.gpu(), call.pool_shape(in, out, window), call.in_order(grad, out, dtype_of(grad)),
                        call.buffer(grad_x), {divisor, counts_padding});
  return grad_x;
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("max_pool2d", TORCH_BOX(&max_pool2d));
  library.impl("max_pool2d_backward", TORCH_BOX(&max_pool2d_backward));
  library.impl("max_pool_before_norm", TORCH_BOX(&max_pool_before_norm));
  library.impl("max_pool_before_norm_backward", TORCH_BOX(&max_pool_before_norm_backward));
  library.impl("avg_pool2d", TORCH_BOX(&avg_pool2d));
  library.impl("avg_pool2d_backward", TORCH_BOX(&avg_pool2d_backward));
}

}  // namespace fastops
