#include "augment/augment.h"
#include "binding/channel_order.h"

namespace fastops {
namespace {

std::tuple<Tensor, Tensor> augmented_batch(Tensor images, Tensor labels, Tensor indices, Tensor mean, Tensor deviation,
                                           Tensor seed, int64_t shift, bool flips, ScalarType dtype) {
  ChannelCall call("augmented_batch", images, /*channels_last=*/true);
  call.require(images.dim() == 4 && images.scalar_type() == ScalarType::Byte, "uint8 images in four dimensions");
  const Shape sizes = shape_of(images), strides = strides_of(images);
  const int64_t batch = indices.numel(), image_size = sizes[1] * sizes[2] * sizes[3];
  call.require(image_size > 0 && image_size < 1 << 30 && shift >= 0 && shift < 1 << 30, "sizes from 1 to 2^30");
  const DType accumulator = accumulator_of(dtype_of(dtype));
  call.require_accumulates_in(dtype_of(dtype), accumulator);

  Tensor batch_images = call.empty_in_order({batch, sizes[1], sizes[2], sizes[3]}, dtype_of(dtype));
  Tensor batch_labels = call.empty({batch}, DType::i64);
  augment(call.gpu(), {.images = static_cast<const uint8_t*>(images.const_data_ptr()),
                       .strides = {strides[0], strides[1], strides[2], strides[3]},
                       .samples = sizes[0],
                       .channels = int(sizes[1]),
                       .height = int(sizes[2]),
                       .width = int(sizes[3]),
                       .labels = call.indices(labels, sizes[0]),
                       .indices = call.indices(indices, batch),
                       .batch = batch,
                       .mean = call.contiguous(mean, sizes[1], accumulator),
                       .deviation = call.contiguous(deviation, sizes[1], accumulator),
                       .seed = call.contiguous(seed, 1, DType::i64).as<int64_t>(),
                       .shift = int(shift),
                       .flips = flips,
                       .batch_images = call.buffer(batch_images),
                       .batch_labels = call.buffer(batch_labels).as<int64_t>()});
  return {batch_images, batch_labels};
}

}  // namespace

FASTOPS_KERNELS(library) { library.impl("augmented_batch", TORCH_BOX(&augmented_batch)); }

}  // namespace fastops
