// Finds a matrix's scales in one pass, and casts it to both layouts in a second. Bound by memory.
//
// A thread holds 16 rows of 16 bytes. That is a whole vector of each transposed row, so nothing passes through shared
// memory. The cast walks backwards, to begin with what the kernel before it has left in L2.
#include "common/column_sum.cuh"
#include "float8/quantize.h"
#include "float8/scale.cuh"

namespace fastops::float8 {

constexpr int kThreads = 128, kWarps = kThreads / kWarpSize, kPatchRows = 16;

// A warp is 4 threads down by 8 across, and a block 2 warps by 2.
template <typename T>
struct Patch {
  static constexpr int kCols = kVectorWidth<T>, kTileCols = 16 * kCols;
  int64_t row, col;
  Packed<T, kCols> rows[kPatchRows];

  static constexpr int64_t tiles_across(const QuantizeParams& p) { return round_up(p.cols, kDepth) / kTileCols; }
  static constexpr int64_t tiles(const QuantizeParams& p) { return ceil_div(p.rows, kDepth) * tiles_across(p); }

  // What lies outside the matrix is zero.
  FASTOPS_DEVICE Patch(const QuantizeParams& p, uint32_t tile) {
    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    const uint32_t across = tiles_across(p);
    row = int64_t{tile / across} * kDepth + (warp / 2 * 4 + lane / 8) * kPatchRows;
    col = int64_t{tile % across} * kTileCols + (warp % 2 * 8 + lane % 8) * kCols;
    const T* start = p.x.as<T>() + row * p.stride + col;
    const int count = smaller(p.cols - col, kCols);
    if (row + kPatchRows <= p.rows && count == kCols && is_aligned_for<kCols>(start) && p.stride % kCols == 0) {
      each_index<kPatchRows>([&](int r) { rows[r] = load_aligned<kCols>(start + r * p.stride); });
    } else {
      each_index<kPatchRows>(
          [&](int r) { rows[r] = load_packed<kCols>(start + r * p.stride, row + r < p.rows ? count : 0); });
    }
  }

  FASTOPS_DEVICE float at(int r, int c) const { return rows[r].unpack()[c]; }
};

// Over the lanes whose numbers differ by multiples of kNearest, up to kFarthest.
template <typename Op, int kNearest, int kFarthest, typename A>
FASTOPS_DEVICE A combine(A value) {
  FASTOPS_UNROLL
  for (int distance = kNearest; distance <= kFarthest; distance *= 2)
    value = Op{}(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

struct Larger {
  FASTOPS_DEVICE uint32_t operator()(uint32_t a, uint32_t b) const { return larger(a, b); }
};

// Each block leaves a scale of its own, which spares zeroing one for all. With no partials it raises that one.
template <typename T>
__global__ void __launch_bounds__(kThreads, 4) tensor_scale_kernel(const __grid_constant__ QuantizeParams p) {
  if constexpr (ptx::kHasFloat8 && sizeof(T) > 0) {  // Only a test that depends on T discards the body.
    __shared__ uint32_t of_warp[kWarps];
    ptx::await_previous_kernel();
    Amax<T> amax;
    for (uint32_t tile = blockIdx.x; tile < Patch<T>::tiles(p); tile += gridDim.x) {
      const Patch<T> patch(p, tile);
      each_index<kPatchRows>([&](int r) { amax.see(patch.rows[r]); });
    }
    uint32_t largest = amax.of_warp();
    if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = largest;
    __syncthreads();
    if (threadIdx.x > 0) return;
    each_index<kWarps>([&](int warp) { largest = larger(largest, of_warp[warp]); });
    if (p.partials == 0) return raise_scale(p.partial_scales, largest);
    p.partial_scales[blockIdx.x] = __uint_as_float(scale_bits(largest));
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 4) row_scales_kernel(const __grid_constant__ QuantizeParams p) {
  if constexpr (ptx::kHasFloat8 && sizeof(T) > 0) {
    const Patch<T> patch(p, blockIdx.x);
    const int lane = threadIdx.x % kWarpSize;
    // Each lane keeps two of the results, so that a warp's atomics are adjacent.
    if (p.straight.values) {
      uint32_t mine[2] = {};
      each_index<kPatchRows>([&](int r) {
        Amax<T> amax;
        amax.see(patch.rows[r]);
        const uint32_t largest = combine<Larger, 1, 4>(amax.of_thread());
        if (r % 8 == lane % 8) mine[r / 8] = largest;
      });
      each_index<2>([&](int i) {
        const int64_t row = patch.row + 8 * i + lane % 8;
        if (row < p.rows) raise_scale(p.straight.scales + row, mine[i]);
      });
    }
    if (p.transposed.values) {
      uint32_t mine[2] = {};
      each_index<Patch<T>::kCols>([&](int c) {
        uint32_t largest = 0;
        each_index<kPatchRows>([&](int r) { largest = larger(largest, magnitude(patch.at(r, c))); });
        largest = combine<Larger, 8, 16>(largest);
        if (c % 4 == lane / 8) mine[c / 4] = largest;
      });
      each_index<Patch<T>::kCols / 4>([&](int i) {
        const int64_t col = patch.col + 4 * i + lane / 8;
        if (col < p.cols) raise_scale(p.transposed.scales + col, mine[i]);
      });
    }
  }
}

FASTOPS_DEVICE uint32_t tensor_scale(const QuantizeParams& p) {
  const auto* partials = reinterpret_cast<const uint32_t*>(p.partial_scales);
  if (p.partials == 1) return *partials;
  uint32_t scale = 0;
  each_index<kMostPartialScales / (4 * kWarpSize)>([&](int i) {
    const int first = 4 * (i * kWarpSize + threadIdx.x % kWarpSize);
    const auto four = load_aligned<4>(partials + (first < p.partials ? first : 0));
    each_index<4>([&](int j) { scale = larger(scale, four.words[j]); });
  });
  return ptx::max_of_warp(scale);
}

// Writes kLines rows of one layout, from `line` on and at `place`. value(line, i) is an element of the patch.
template <int kLines, int kLength, typename Value>
FASTOPS_DEVICE void write_lines(const QuantizeParams& p, const Quantized& out, uint32_t scale, int64_t line,
                                int64_t lines, int64_t place, int64_t length, Value&& value) {
  if (!p.is_rowwise && line == 0 && place == 0) *out.scales = __uint_as_float(scale);
  const auto inverses = Vec<float, kLines>::from([&](int i) {
    return inverse_of(p.is_rowwise ? __float_as_uint(out.scales[smaller(line + i, lines - 1)]) : scale);
  });
  const int64_t pitch = round_up(length, kDepth);
  uint8_t* start = out.values + line * pitch + place;
  each_index<kLines>([&](int i) {
    Packed<uint32_t, kLength / 4> packed;
    each_index<kLength / 4>([&](int word) {
      const auto scaled = Vec<float, 4>::from([&](int j) { return value(i, 4 * word + j); }) * inverses[i];
      packed.words[word] = ptx::narrow_to_e4m3(scaled[0], scaled[1], scaled[2], scaled[3]);
    });
    if (line + i < lines) store_aligned(reinterpret_cast<uint32_t*>(start + i * pitch), packed);
  });
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 4) cast_kernel(const __grid_constant__ QuantizeParams p) {
  if constexpr (ptx::kHasFloat8 && sizeof(T) > 0) {
    constexpr int kCols = Patch<T>::kCols;
    ptx::await_previous_kernel();
    const Patch<T> patch(p, gridDim.x - 1 - blockIdx.x);
    const uint32_t scale = p.is_rowwise ? 0 : tensor_scale(p);
    if (p.straight.values) {
      write_lines<kPatchRows, kCols>(p, p.straight, scale, patch.row, p.rows, patch.col, p.cols,
                                     [&](int r, int c) { return patch.at(r, c); });
    }
    if (p.transposed.values) {
      write_lines<kCols, kPatchRows>(p, p.transposed, scale, patch.col, p.cols, patch.row, p.rows,
                                     [&](int c, int r) { return patch.at(r, c); });
    }
    if (!p.column_sums) return;
    Vec<float, kCols> sums = {};
    each_index<kPatchRows>([&](int r) { sums += patch.rows[r].unpack(); });
    sums = sums.map([](float sum) { return combine<Sum, 8, 16>(sum); });
    if (threadIdx.x % kWarpSize >= 8) return;
    store(p.partial_sums + patch.row / kRowsInPartialSum * p.cols + patch.col, sums,
          smaller(p.cols - patch.col, kCols));
  }
}

__global__ void gather_bytes_kernel(uint8_t* out, const uint8_t* in, int64_t count, int64_t cols, int64_t row_stride,
                                    int64_t col_stride) {
  const int64_t index = thread_in_grid();
  if (index < count) out[index] = in[index / cols * row_stride + index % cols * col_stride];
}

// Returns the number of blocks, which is a multiple of 4 so that their scales are whole vectors.
template <typename T>
static int launch_tensor_scale(const Gpu& gpu, QuantizeParams p, bool has_partials) {
  const int blocks = smaller(round_up(Patch<T>::tiles(p), 4), kMostPartialScales);
  p.partials = has_partials ? blocks : 0;
  launch(tensor_scale_kernel<T>, gpu, {.blocks = blocks, .threads = kThreads, .starts_early = true}, p);
  return blocks;
}

void clear(const Gpu& gpu, float* values, int64_t count) { fill_zero(gpu, values, count * sizeof(float)); }

void quantize(const Gpu& gpu, QuantizeParams p) {
  with_tensor_core_type(p.x.dtype, [&]<typename T>(T) {
    const int64_t tiles = Patch<T>::tiles(p);
    if (p.is_rowwise || tiles == 0) {
      if (p.straight.scales) clear(gpu, p.straight.scales, p.is_rowwise ? p.rows : 1);
      if (p.transposed.scales) clear(gpu, p.transposed.scales, p.is_rowwise ? p.cols : 1);
      launch(row_scales_kernel<T>, gpu, {.blocks = tiles, .threads = kThreads}, p);
    } else if (p.partials == 0) {
      p.partials = launch_tensor_scale<T>(gpu, p, true);
    }
    launch(cast_kernel<T>, gpu, {.blocks = tiles, .threads = kThreads, .starts_early = true}, p);
  });
  if (!p.column_sums) return;
  launch_column_sum<float>(gpu, {.in = {p.partial_sums, DType::f32},
                                 .out = p.column_sums,
                                 .rows = round_up(p.rows, kDepth) / kRowsInPartialSum,
                                 .cols = p.cols});
}

void measure(const Gpu& gpu, Buffer x, int64_t rows, int64_t cols, float* scale) {
  const QuantizeParams p{.x = x, .rows = rows, .cols = cols, .stride = cols, .partial_scales = scale};
  with_tensor_core_type(x.dtype, [&]<typename T>(T) { launch_tensor_scale<T>(gpu, p, false); });
}

void gather_bytes(const Gpu& gpu, uint8_t* out, const uint8_t* in, int64_t rows, int64_t cols, int64_t row_stride,
                  int64_t col_stride) {
  launch(gather_bytes_kernel, gpu, {.blocks = ceil_div(rows * cols, kThreads), .threads = kThreads}, out, in,
         rows * cols, cols, row_stride, col_stride);
}

}  // namespace fastops::float8
