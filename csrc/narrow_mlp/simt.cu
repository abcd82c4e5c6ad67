// The mathematics of sm80_forward.cu and sm80_backward.cu, without tensor cores: for float32, float64 and older GPUs.
//
// A block keeps a few rows in shared memory, column by column, and a thread computes 16 bytes of one column. Bound by
// shared memory, and in backward by the L2 traffic of the block's sums.
#include "common/activation.cuh"
#include "common/memory.cuh"
#include "common/runtime/launch.cuh"
#include "narrow_mlp/paths.h"

namespace fastops::narrow_mlp::simt {

// A column is four vectors, and a fifth that moves its neighbour to other banks.
constexpr int kVectors = 4, kPitch = kVectors + 1;

constexpr int shared_bytes(int width, int tiles) { return tiles * width * kPitch * 16; }
static_assert(shared_bytes(kMaxWidth, kMaxLayers + 1) <= kMaxSharedBytes);

// Each method is for the whole block, and those that write to a tile end with a barrier.
template <typename T>
struct Tile {
  using A = Accumulator<T>;
  static constexpr int kRows = tile_rows(sizeof(A)), kLength = kRows / kVectors;
  using Values = Vec<A, kLength>;
  Packed<A, kLength>* vectors;

  FASTOPS_DEVICE Tile(const Params& p, int index)
      : vectors(dynamic_shared<Packed<A, kLength>>() + index * p.plan.width * kPitch) {}

  FASTOPS_DEVICE Values get(int col, int vector) const { return vectors[col * kPitch + vector].unpack(); }
  FASTOPS_DEVICE A& at(int row, int col) const { return vectors[col * kPitch + row / kLength].words[row % kLength]; }

  // Rounds to T, as separate layers would.
  template <typename Make>
  FASTOPS_DEVICE void fill(int cols, Make&& values_at) const {
    for (int item = threadIdx.x; item < cols * kVectors; item += kThreads) {
      const int col = item % cols, vector = item / cols;
      vectors[col * kPitch + vector] =
          pack<A>(values_at(col, vector).map([](A value) { return widen(narrow<T>(value)); }));
    }
    __syncthreads();
  }

  FASTOPS_DEVICE void load(Buffer matrix, int64_t first, int64_t rows, int cols) const {
    for (int i = threadIdx.x; i < kRows * cols; i += kThreads) {
      at(i / cols, i % cols) = first + i / cols < rows ? widen(matrix.as<T>()[first * cols + i]) : A(0);
    }
    __syncthreads();
  }

  FASTOPS_DEVICE void store(Buffer matrix, int64_t first, int64_t rows, int cols) const {
    for (int i = threadIdx.x; i < smaller(rows - first, kRows) * cols; i += kThreads) {
      matrix.as<T>()[first * cols + i] = narrow<T>(at(i / cols, i % cols));
    }
  }

  // The sum of this tile's columns, each times its entry in one column of a packed matrix.
  FASTOPS_DEVICE Values combine(int cols, int vector, const T* factors, int width) const {
    Values total = {};
    for (int start = 0; start < cols; start += 16) {  // Nested, so that rounding errors grow slowly.
      Values part = {};
#pragma unroll 4
      for (int col = start; col < smaller(start + 16, cols); ++col)
        part += get(col, vector) * widen(factors[col * width]);
      total += part;
    }
    return total;
  }

  FASTOPS_DEVICE void apply_layer(const Params& p, int depth, const Tile& input) const {
    const int width = p.plan.width;
    const T* packed = p.packed.as<T>() + depth * p.plan.packed_per_layer();
    fill(p.network.layers[depth].outputs, [&](int col, int vector) {
      return input.combine(p.network.layers[depth].inputs, vector, packed + col, width) +
             widen(packed[2 * width * width + col]);
    });
  }

  // What enters layer `depth`: x, or the activation of what the layer before left in `z`.
  FASTOPS_DEVICE void prepare_input(const Params& p, int depth, int64_t first, const Tile& z) const {
    const int cols = p.network.layers[depth].inputs;
    if (depth == 0) return load(p.x, first, p.rows, cols);
    fill(cols, [&](int col, int vector) { return z.get(col, vector).map([&](A v) { return activated(p, v).value; }); });
  }

  static FASTOPS_DEVICE Activated<A> activated(const Params& p, A z) {
    Activated<A> result;
    with_activation(p.network.activation, [&]<typename Function>(Function) { result = Function::at(z); });
    return result;
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads) forward_kernel(const __grid_constant__ Params p) {
  const Tile<T> input(p, 0), z(p, 1);
  const int64_t first = int64_t{blockIdx.x} * Tile<T>::kRows;
  for (int depth = 0; depth < p.network.depth; ++depth) {
    input.prepare_input(p, depth, first, z);
    z.apply_layer(p, depth, input);
  }
  z.store(p.y, first, p.rows, p.network.layers[p.network.depth - 1].outputs);
}

template <typename T>
FASTOPS_DEVICE void add_parameter_gradients(const Params& p, int depth, const Tile<T>& grad, const Tile<T>& input) {
  const Layer& layer = p.network.layers[depth];
  const int width = p.plan.width;
  auto* sums = p.sums.as<Accumulator<T>>() + (blockIdx.x * p.network.depth + depth) * p.plan.sums_per_layer();
  for (int item = threadIdx.x; item < layer.outputs * (layer.inputs + bool(layer.bias)); item += kThreads) {
    const bool is_bias = item >= layer.outputs * layer.inputs;
    const int output = is_bias ? item - layer.outputs * layer.inputs : item / layer.inputs, col = item % layer.inputs;
    typename Tile<T>::Values total = {};
    FASTOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) total += is_bias ? grad.get(output, v) : grad.get(output, v) * input.get(col, v);
    sums[is_bias ? width * width + output : output * width + col] += total.sum();
  }
  __syncthreads();
}

// Tile 0 holds a layer's input. Tile d + 1 holds what layer d gave, until the gradient of that replaces it.
template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    backward_kernel(const __grid_constant__ Params p) {
  using Rows = Tile<T>;
  const int last = p.network.depth - 1, width = p.plan.width;
  const Rows input(p, 0);
  for (int64_t first = blockIdx.x * Rows::kRows; first < p.rows; first += gridDim.x * Rows::kRows) {
    for (int depth = 0; depth < last; ++depth) {
      input.prepare_input(p, depth, first, Rows(p, depth));
      Rows(p, depth + 1).apply_layer(p, depth, input);
    }
    Rows(p, last + 1).load(p.y, first, p.rows, p.network.layers[last].outputs);
    for (int depth = last; depth >= 0; --depth) {
      const Layer& layer = p.network.layers[depth];
      const Rows below(p, depth), grad(p, depth + 1);
      if (p.sums) {
        input.prepare_input(p, depth, first, below);
        add_parameter_gradients(p, depth, grad, input);
      }
      if (depth == 0 && !p.grad_x) break;
      const T* transposed = p.packed.as<T>() + depth * p.plan.packed_per_layer() + width * width;
      below.fill(layer.inputs, [&](int col, int vector) {
        const auto grad_input = grad.combine(layer.outputs, vector, transposed + col, width);
        return depth == 0
                   ? grad_input
                   : grad_input * below.get(col, vector).map([&](auto z) { return Rows::activated(p, z).derivative; });
      });
    }
    if (p.grad_x) input.store(p.grad_x, first, p.rows, p.network.layers[0].inputs);
    __syncthreads();
  }
}

void forward(const Gpu& gpu, const Params& p) {
  with_float_type(p.x.dtype, [&]<typename T>(T) {
    launch(forward_kernel<T>, gpu,
           {.blocks = ceil_div(p.rows, Tile<T>::kRows),
            .threads = kThreads,
            .shared_bytes = shared_bytes(p.plan.width, 2)},
           p);
  });
}

void backward(const Gpu& gpu, const Params& p) {
  if (gpu.capability < 80 && shared_bytes(p.plan.width, p.network.depth + 1) > 64 << 10) {
    throw std::invalid_argument("fastops.narrow_mlp: this GPU's shared memory holds 5 layers of widths above 64");
  }
  with_float_type(p.x.dtype, [&]<typename T>(T) {
    launch(
        backward_kernel<T>, gpu,
        {.blocks = p.plan.blocks, .threads = kThreads, .shared_bytes = shared_bytes(p.plan.width, p.network.depth + 1)},
        p);
  });
}

}  // namespace fastops::narrow_mlp::simt
