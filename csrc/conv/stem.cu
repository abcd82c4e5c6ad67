// The rearrangements around a stem's products, as stem.h defines them. A thread writes one pixel, or one value of a
// filter. Bound by memory.
#include "common/memory.cuh"
#include "common/runtime/launch.cuh"
#include "conv/stem.h"

namespace fastops::conv {

constexpr int kStemThreads = 256;

FASTOPS_DEVICE Pixel pixel_at(uint64_t index, uint32_t rows, uint32_t cols) {
  const uint64_t line = index / cols, image = line / rows;
  return {int(image), int(line - image * rows), int(index - line * cols)};
}

template <typename T>
__global__ void __launch_bounds__(kStemThreads) fold_kernel(StridedImages tensor, Axis rows, Axis cols, T* cells) {
  const Pixel cell = pixel_at(thread_in_grid(), rows.outputs, cols.outputs);
  if (cell.image >= tensor.images) return;
  const Pixel top{cell.image, rows.at(cell.row), cols.at(cell.col)};
  const T* source = tensor.buffer.as<T>() + tensor.offset(top);
  T values[kCellSize];
  FASTOPS_UNROLL
  for (int j = 0, i = 0, c = 0; j < kCellSize; ++j) {
    const bool exists = i < rows.taps && rows.has_input(top.row + i) && cols.has_input(top.col);
    values[j] = exists ? source[i * tensor.row_stride + c * tensor.channel_stride] : T{};
    if (++c == tensor.channels) c = 0, ++i;
  }
  Packed<T, kCellSize> packed{};
  FASTOPS_UNROLL
  for (int j = 0; j < kCellSize; ++j) packed.put(j, values[j]);
  store_aligned(cells + thread_in_grid() * kCellSize, packed);
}

template <typename T>
__global__ void __launch_bounds__(kStemThreads)
    unfold_kernel(Images blocks, int height, int width, StridedImages tensor) {
  const Pixel pixel = pixel_at(thread_in_grid(), tensor.rows, tensor.cols);
  if (pixel.image >= tensor.images) return;
  const T* source = blocks.at<T>({pixel.image, pixel.row / height, pixel.col / width}) +
                    (pixel.row % height * width + pixel.col % width) * tensor.channels;
  T values[kMostStemChannels];
  FASTOPS_UNROLL
  for (int c = 0; c < kMostStemChannels; ++c) values[c] = c < tensor.channels ? source[c] : T{};
  FASTOPS_UNROLL
  for (int c = 0; c < kMostStemChannels; ++c) {
    if (c < tensor.channels) tensor.buffer.as<T>()[tensor.offset(pixel) + c * tensor.channel_stride] = values[c];
  }
}

template <typename T>
__global__ void __launch_bounds__(kStemThreads)
    spread_filters_kernel(StridedImages weight, BlockSide rows, BlockSide cols, T* filters) {
  const int pitch = round_up(weight.images, kVectorWidth<T>), k = thread_in_grid() % pitch;
  const Pixel tap = pixel_at(thread_in_grid() / pitch, rows.backward.taps, cols.backward.taps);
  const int c = tap.image % weight.channels, pixel = tap.image / weight.channels;
  if (pixel >= rows.size * cols.size) return;
  const int r = rows.layer_tap(pixel / cols.size, tap.row), s = cols.layer_tap(pixel % cols.size, tap.col);
  const bool exists = k < weight.images && r >= 0 && r < weight.rows && s >= 0 && s < weight.cols;
  filters[thread_in_grid()] =
      exists ? weight.buffer.as<T>()[weight.offset({k, r, s}) + c * weight.channel_stride] : T{};
}

static LaunchShape threads_for(int64_t count) {
  return {.blocks = ceil_div(count, kStemThreads), .threads = kStemThreads};
}

void fold(const Gpu& gpu, const StridedImages& tensor, const Axis& rows, const Axis& cols, void* cells) {
  const LaunchShape shape = threads_for(int64_t{tensor.images} * rows.outputs * cols.outputs);
  with_float_type(tensor.buffer.dtype, [&]<typename T>(T) {
    launch(fold_kernel<T>, gpu, shape, tensor, rows, cols, static_cast<T*>(cells));
  });
}

void unfold(const Gpu& gpu, const Images& blocks, int height, int width, const StridedImages& tensor) {
  const LaunchShape shape = threads_for(int64_t{tensor.images} * tensor.rows * tensor.cols);
  with_float_type(tensor.buffer.dtype,
                  [&]<typename T>(T) { launch(unfold_kernel<T>, gpu, shape, blocks, height, width, tensor); });
}

void spread_filters(const Gpu& gpu, const StridedImages& weight, const BlockSide& rows, const BlockSide& cols,
                    void* filters) {
  const int64_t taps = int64_t{rows.size} * cols.size * weight.channels * rows.backward.taps * cols.backward.taps;
  with_float_type(weight.buffer.dtype, [&]<typename T>(T) {
    const LaunchShape shape = threads_for(taps * round_up(weight.images, kVectorWidth<T>));
    launch(spread_filters_kernel<T>, gpu, shape, weight, rows, cols, static_cast<T*>(filters));
  });
}

}  // namespace fastops::conv
