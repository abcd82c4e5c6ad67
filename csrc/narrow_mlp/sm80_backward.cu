// From the last layer to the first, with z for what the layer before gave and h = activation(z):
//   grad_weight += grad^T * h;  grad_bias += the sum of grad's rows;  grad = (grad * weight) * activation'(z)
//
// A block takes tiles of 128 rows in turn. Each warp runs forward again on its 16 rows and stashes every z, and then
// carries grad back in its registers. For the weight gradient the warps pool grad and h in shared memory, and each adds
// whole patches to the block's own sums, which stay in L2. Only x, its gradient and y's cross memory. Bound by L1.
#include "common/ptx/atomic.cuh"
#include "common/runtime/launch.cuh"
#include "narrow_mlp/strip.cuh"

namespace fastops::narrow_mlp::sm80 {

template <typename T, int kWidth>
struct Pool {
  using Tile = SharedTile<T, kTileRows, kWidth>;
  Tile grad, input;

  // The order of rows is free, as they are summed over. This one keeps neighbouring rows of a strip in different banks.
  static FASTOPS_DEVICE void put(Tile& tile, int warp, int piece, const Packed<T, 8>& values) {
    const int row = Strip<T, kWidth>::row_of(piece),
              shuffled = kWidth > kChunk ? row / 8 * 8 + row % 2 * 4 + row % 8 / 2 : row;
    store_aligned(tile.at(16 * warp + shuffled, Strip<T, kWidth>::col_of(piece)), values);
  }

  // Adds to one patch of the weight's sums. The patches at the left edge also add to the bias's. Each sum has
  // one thread, so the order is fixed: the adds are atomic only to keep them out of L1.
  FASTOPS_DEVICE void add_patch(float* sums, int output, int first_input, bool with_bias) const {
    constexpr uint32_t kOnes = std::is_same_v<T, f16> ? 0x3c003c00 : 0x3f803f80;
    float* of_lane = sums + sum_index(kWidth, output, first_input) + threadIdx.x % kWarpSize * 4;
    Vec<float, 4> own[4] = {}, grad_bias = {};
#pragma unroll 4
    for (int row = 0; row < kTileRows; row += 16) {
      uint32_t a[4], b[4];
      grad.template load_a<true>(a, output, row);
      FASTOPS_UNROLL
      for (int i = 0; i < 4; i += 2) {
        input.template load_b<true>(b, first_input + 8 * i, row);
        ptx::mma<T>(own[i].values, a, b[0], b[1]);
        ptx::mma<T>(own[i + 1].values, a, b[2], b[3]);
      }
      if (with_bias) ptx::mma<T>(grad_bias.values, a, kOnes, kOnes);
    }
    FASTOPS_UNROLL
    for (int i = 0; i < 16; i += ptx::kAtomicFloats)
      ptx::add_floats(of_lane + i / 4 * kWarpSize * 4 + i % 4, &own[i / 4][i % 4]);
    if (with_bias && threadIdx.x % 4 < 2) {
      const bool is_lower = threadIdx.x % 2;
      atomicAdd(sums + kWidth * kWidth + output + accumulator_row(2 * is_lower),
                is_lower ? grad_bias[2] : grad_bias[0]);
    }
  }

  FASTOPS_DEVICE void add_layer(float* sums, const Layer& layer, int warp) const {
    constexpr int kAcross = kWidth / kChunk;
#pragma unroll 1
    for (int patch = warp; patch / kAcross * kPatchRows < layer.outputs; patch += kThreads / kWarpSize) {
      const int first_input = patch % kAcross * kChunk;
      if (first_input < layer.inputs)
        add_patch(sums, patch / kAcross * kPatchRows, first_input, layer.bias && first_input == 0);
    }
  }
};

template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads, kWidth < kMaxWidth ? kBlocksPerMultiprocessor : 1)
    backward_kernel(const __grid_constant__ Params p) {
  if constexpr (ptx::kHasSm80) {
    using Rows = Strip<T, kWidth>;
    using Piece = Rows::Piece;
    auto& pool = *dynamic_shared<Pool<T, kWidth>>();
    const Network& network = p.network;
    const int warp = warp_index(), last = network.depth - 1, inputs = network.layers[0].inputs;
    Piece* stash = p.stash ? p.stash.as<Piece>() + blockIdx.x * last * Rows::kPieces * kThreads
                           : reinterpret_cast<Piece*>(&pool + 1);
    const auto stashed = [&](int depth, int piece) -> Piece& {
      return stash[(depth * Rows::kPieces + piece) * kThreads + threadIdx.x];
    };

    for (int64_t tile = blockIdx.x; tile * kTileRows < p.rows; tile += gridDim.x) {
      const int64_t first = tile * kTileRows + 16 * warp;
      Rows hidden, grad;
      hidden.load(p.x, first, p.rows, inputs);
      grad.load(p.y, first, p.rows, network.layers[last].outputs);
      if (const int64_t next = first + int64_t{gridDim.x} * kTileRows; next + 16 <= p.rows) {
        const int lane = threadIdx.x % kWarpSize, outputs = network.layers[last].outputs;
        ptx::prefetch_range(p.x.as<T>() + next * inputs, 16 * inputs * sizeof(T), lane, kWarpSize);
        ptx::prefetch_range(p.y.as<T>() + next * outputs, 16 * outputs * sizeof(T), lane, kWarpSize);
      }
      for (int depth = 0; depth < last; ++depth) {
        if (depth > 0) hidden.activate(network.activation);
        const PackedLayer<T> layer(p, depth, kWidth);
        hidden = hidden.times(layer.weight, layer.bias);
        Rows::each([&](int i) { stashed(depth, i) = hidden.pieces[i]; });
      }

      for (int depth = last; depth >= 0; --depth) {
        if (p.sums) {
          __syncthreads();  // Other warps may still be reading the layer before.
          Rows::each([&](int i) { pool.put(pool.grad, warp, i, grad.pieces[i]); });
        }
        if (depth > 0 || p.grad_x) grad = grad.times(PackedLayer<T>(p, depth, kWidth).transposed);
        if (depth > 0) {
          with_activation(network.activation, [&]<typename Function>(Function) FASTOPS_INLINE {
            Rows::each([&](int i) FASTOPS_INLINE {
              const Piece z = stashed(depth - 1, i);
              pool.put(pool.input, warp, i, Rows::template activated<Function>(z));
              grad.pieces[i] = Rows::template mul_derivative<Function>(grad.pieces[i], z);
            });
          });
        } else if (p.grad_x) {
          grad.store(p.grad_x, first, p.rows, inputs);
        }
        if (p.sums) {
          if (depth == 0) {
            Rows x;
            x.load(p.x, first, p.rows, inputs);
            Rows::each([&](int i) { pool.put(pool.input, warp, i, x.pieces[i]); });
          }
          __syncthreads();
          pool.add_layer(p.sums.as<float>() + (blockIdx.x * network.depth + depth) * p.plan.sums_per_layer(),
                         network.layers[depth], warp);
        }
      }
    }
  }
}

void backward(const Gpu& gpu, const Params& p) {
  const int shared_bytes = backward_shared_bytes(p.plan.width, p.stash ? 0 : p.network.depth - 1);
  with_strip_type(p, [&]<typename T, int kWidth>(T, Constant<kWidth>) {
    launch(backward_kernel<T, kWidth>, gpu,
           {.blocks = p.plan.blocks, .threads = kThreads, .shared_bytes = shared_bytes}, p);
  });
}

}  // namespace fastops::narrow_mlp::sm80
