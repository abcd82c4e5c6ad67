// y[image, row, col, c] = bias[c] + sum over taps (r, s) of x[image, rows.at(row, r), cols.at(col, s), c] * w[r, s, c]
//
// A thread owns a few channels of a run of outputs, one below the other. Where consecutive rows slide over the same
// inputs, it loads those once for three vertical taps. Neighbouring threads take further channels and columns, so L1
// serves the horizontal taps. Bound by memory: x and y, once each.
#include <utility>

#include "common/memory.cuh"
#include "common/reduce.cuh"
#include "common/runtime/launch.cuh"
#include "conv/methods.h"

namespace fastops::conv {

constexpr int kRun = 4, kSlidingTaps = 3, kDepthwiseThreads = 128;

// The top of the index-th run.
FASTOPS_DEVICE Pixel run_start(const Problem& p, uint64_t index) {
  const uint32_t runs_down = ceil_div(p.rows.outputs, kRun), cols = p.cols.outputs;
  const uint64_t line = index / cols, image = line / runs_down;
  return {int(image), int(line - image * runs_down) * kRun, int(index - line * cols)};
}

constexpr int64_t run_count(const Problem& p) {
  return int64_t{p.images} * ceil_div(p.rows.outputs, kRun) * p.cols.outputs;
}

// What a run reads with kTaps vertical taps from (r, s) on: output i and tap t meet value i + t.
template <typename T, int kWidth, int kTaps>
struct Window {
  static constexpr int kSize = kRun + kTaps - 1;
  Packed<T, kWidth> values[kSize];

  FASTOPS_DEVICE Window(const Problem& p, const Pixel& start, int channel, int r, int s) {
    const Pixel first{start.image, p.rows.at(start.row, r), p.cols.at(start.col, s)};
    const int step = kTaps > 1 ? 1 : p.rows.stride;
    const bool has_col = s < p.cols.taps && p.cols.has_input(first.col);
    const T* source = p.x.at<T>(first) + channel;
    FASTOPS_UNROLL
    for (int i = 0; i < kSize; ++i, source += step * p.x.row_stride) {
      values[i] =
          has_col && p.rows.has_input(first.row + i * step) ? load_aligned<kWidth>(source) : Packed<T, kWidth>{};
    }
  }
};

template <typename T, int kTaps>
__global__ void __launch_bounds__(kDepthwiseThreads) depthwise_kernel(const __grid_constant__ Problem p) {
  constexpr int kWidth = kVectorWidth<T>;
  using Values = Vec<Accumulator<T>, kWidth>;
  const uint32_t vectors = ceil_div(p.in_channels, kWidth);
  const uint64_t thread = uint64_t{blockIdx.x} * kDepthwiseThreads + threadIdx.x, run = thread / vectors;
  const int channel = (thread - run * vectors) * kWidth;
  const Pixel start = run_start(p, run);
  if (start.image >= p.images) return;

  Values bias = {};
  if (p.bias)
    bias = with_pointer<Accumulator<T>>(
        p.bias, [&](const auto* data) { return load<kWidth>(data + channel, p.in_channels - channel); });
  Values sums[kRun] = {bias, bias, bias, bias};
#pragma unroll 1
  for (int r = 0; r < p.rows.taps; r += kTaps) {
#pragma unroll 1
    for (int s = 0; s < p.cols.taps; ++s) {
      const Window<T, kWidth, kTaps> window(p, start, channel, r, s);
      Packed<T, kWidth> weights[kTaps];
      FASTOPS_UNROLL
      for (int t = 0; t < kTaps; ++t)
        weights[t] = load_aligned<kWidth>(p.w.at<T>({0, smaller(r + t, p.rows.taps - 1), s}) + channel);
      FASTOPS_UNROLL
      for (int t = 0; t < kTaps; ++t) {
        if (t > 0 && r + t >= p.rows.taps) break;
        FASTOPS_UNROLL
        for (int i = 0; i < kRun; ++i) sums[i] += window.values[i + t].unpack() * weights[t].unpack();
      }
    }
  }
  T* out = p.y.at<T>(start) + channel;
  FASTOPS_UNROLL
  for (int i = 0; i < kRun; ++i, out += p.y.row_stride) {
    if (start.row + i < p.rows.outputs) store_aligned(out, pack<T>(sums[i]));
  }
}

constexpr int kTapCols = 3, kMostGradientThreads = 256;

template <typename T>
constexpr int kGradientWidth = smaller(4, kVectorWidth<T>);

// w[split, r, s, c] = sum over the split's runs of y[.., c] * x[.., c]
//
// A thread keeps the sums of kTaps by 3 taps for a few channels. threadIdx.x runs along the channels and threadIdx.y
// along the runs; further taps and channels go to further blocks.
template <typename T, int kTaps>
__global__ void __launch_bounds__(kMostGradientThreads, is_half<T> ? 2 : 1)
    depthwise_wgrad_kernel(const __grid_constant__ Problem p, int splits) {
  constexpr int kWidth = kGradientWidth<T>;
  using A = Accumulator<T>;
  const uint32_t across = ceil_div(p.cols.taps, kTapCols), tap_tiles = across * ceil_div(p.rows.taps, kTaps);
  const uint32_t channel_tiles = ceil_div(p.in_channels, blockDim.x * kWidth);
  const uint32_t tile = blockIdx.x % (tap_tiles * channel_tiles);
  const int r = tile % tap_tiles / across * kTaps, s = tile % across * kTapCols;
  const int channel = (tile / tap_tiles * blockDim.x + threadIdx.x) * kWidth;
  const int64_t split = blockIdx.x / (tap_tiles * channel_tiles), runs = channel < p.in_channels ? run_count(p) : 0;

  Vec<A, kWidth> sums[kTapCols][kTaps] = {};
  for (int64_t run = split * blockDim.y + threadIdx.y; run < runs; run += splits * blockDim.y) {
    const Pixel start = run_start(p, run);
    const int count = p.rows.outputs - start.row;
    Packed<T, kWidth> grads[kRun];
    FASTOPS_UNROLL
    for (int i = 0; i < kRun; ++i) {
      grads[i] =
          i < count ? load_aligned<kWidth>(p.y.at<T>(start) + i * p.y.row_stride + channel) : Packed<T, kWidth>{};
    }
    const Window<T, kWidth, kTaps> windows[kTapCols] = {
        {p, start, channel, r, s}, {p, start, channel, r, s + 1}, {p, start, channel, r, s + 2}};
    FASTOPS_UNROLL
    for (int i = 0; i < kRun; ++i) {
      if (i > 0 && i >= count) break;
      FASTOPS_UNROLL
      for (int t = 0; t < kTapCols * kTaps; ++t)
        sums[t / kTaps][t % kTaps] += grads[i].unpack() * windows[t / kTaps].values[i + t % kTaps].unpack();
    }
  }

  A* filter = static_cast<A*>(p.w.data) + split * p.filter_size() + channel;
  FASTOPS_UNROLL
  for (int t = 0; t < kTapCols * kTaps; ++t) {
    const auto total = sum_thread_column<kMostGradientThreads>(sums[t / kTaps][t % kTaps]);
    const int row = r + t % kTaps, col = s + t / kTaps;
    if (threadIdx.y > 0 || channel >= p.in_channels || row >= p.rows.taps || col >= p.cols.taps) continue;
    store_aligned(filter + (row * p.cols.taps + col) * p.in_pitch(), pack<A>(total));
  }
}

namespace {

// Runs go down the rows, so a single row becomes a column; and they slide only where the taps go down too.
Problem upright(Problem p) {
  if (p.rows.outputs == 1 && p.rows.taps == 1) {
    std::swap(p.rows, p.cols);
    for (Images* images : {&p.x, &p.w, &p.y}) std::swap(images->row_stride, images->col_stride);
  }
  if (p.rows.dilation < 0) {
    p.rows.offset = p.rows.at(0, p.rows.taps - 1), p.rows.dilation *= -1;
    p.w.data = static_cast<char*>(p.w.data) + (p.rows.taps - 1) * p.w.row_stride * size_of(p.dtype);
    p.w.row_stride *= -1;
  }
  return p;
}

int taps_per_window(const Problem& p) {
  return p.rows.stride == 1 && p.rows.dilation == 1 && p.rows.taps > 1 ? kSlidingTaps : 1;
}

void depthwise_fprop(const Gpu& gpu, const Problem& given) {
  const Problem p = upright(given);
  const int64_t threads = run_count(p) * ceil_div(p.in_channels, vector_of(p.dtype));
  with_float_type(p.dtype, [&]<typename T>(T) {
    launch(taps_per_window(p) > 1 ? depthwise_kernel<T, kSlidingTaps> : depthwise_kernel<T, 1>, gpu,
           {.blocks = ceil_div(threads, kDepthwiseThreads), .threads = kDepthwiseThreads}, p);
  });
}

// For one split.
LaunchShape gradient_shape(const Problem& p) {
  constexpr int kMostLanes = 64;
  const int vectors = ceil_div(p.in_channels, smaller(4, vector_of(p.dtype)));
  const int channel_tiles = ceil_div(vectors, kMostLanes), lanes = ceil_div(vectors, channel_tiles);
  return {
      .blocks = int64_t{channel_tiles} * ceil_div(p.cols.taps, kTapCols) * ceil_div(p.rows.taps, taps_per_window(p)),
      .threads = lanes,
      .thread_rows = kMostGradientThreads / next_power_of_two(lanes)};
}

int depthwise_splits(const Gpu& gpu, const Problem& given) {
  constexpr int kBlocksPerMultiprocessor = 12, kFewestRuns = 4;  // Whole waves, whether 2, 3 or 4 blocks are resident.
  const Problem p = upright(given);
  const LaunchShape shape = gradient_shape(p);
  return larger(smaller(kBlocksPerMultiprocessor * gpu.multiprocessors / shape.blocks,
                        run_count(p) / (kFewestRuns * shape.thread_rows)),
                1);
}

void depthwise_wgrad(const Gpu& gpu, const Problem& given, int splits) {
  const Problem p = upright(given);
  LaunchShape shape = gradient_shape(p);
  shape.blocks *= splits;
  with_float_type(p.dtype, [&]<typename T>(T) {
    launch(taps_per_window(p) > 1 ? depthwise_wgrad_kernel<T, kSlidingTaps> : depthwise_wgrad_kernel<T, 1>, gpu, shape,
           p, splits);
  });
}

}  // namespace

Launchers depthwise_launchers() { return {nullptr, depthwise_fprop, depthwise_splits, depthwise_wgrad}; }

}  // namespace fastops::conv
