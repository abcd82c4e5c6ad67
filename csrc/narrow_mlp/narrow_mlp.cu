// Chooses the path, packs the parameters for it, and adds up the blocks' parameter gradients.
#include "common/memory.cuh"
#include "common/reduce.cuh"
#include "common/runtime/launch.cuh"
#include "narrow_mlp/paths.h"

namespace fastops::narrow_mlp {

// A thread casts and places one weight, for forward and for backward. That is a few microseconds for any network.
template <typename T>
__global__ void __launch_bounds__(kThreads) pack_kernel(const __grid_constant__ Params p) {
  using A = Accumulator<T>;
  const int width = p.plan.width, thread = blockIdx.x * kThreads + threadIdx.x;
  const int depth = thread / (width * width), output = thread / width % width, input = thread % width;
  const Layer& layer = p.network.layers[depth];
  const auto value = [&](Buffer buffer, int index, bool exists) {
    return buffer && exists && output < layer.outputs ? narrow<T>(read<A>(buffer, index)) : T{};
  };
  const auto place = [&](int to, int from) {
    return p.plan.on_tensor_cores ? sm80::packed_index(width, to, from) : from * width + to;
  };
  T* packed = p.packed.as<T>() + depth * p.plan.packed_per_layer();
  packed[place(output, input)] = packed[width * width + place(input, output)] =
      value(layer.weight, output * layer.inputs + input, input < layer.inputs);
  if (input == 0) packed[2 * width * width + output] = value(layer.bias, output, true);
}

// threadIdx.x runs along the parameters and threadIdx.y over the blocks of backward, in a fixed order. Bound by L2.
template <typename A>
__global__ void __launch_bounds__(kThreads) add_blocks_kernel(const __grid_constant__ Params p, int parameters) {
  const int parameter = smaller(int(blockIdx.x * blockDim.x + threadIdx.x), parameters - 1), width = p.plan.width;
  int depth = p.network.depth - 1;
  while (p.network.layers[depth].first_parameter > parameter) --depth;
  const Layer& layer = p.network.layers[depth];
  const int own = parameter - layer.first_parameter, output = own / layer.inputs, input = own % layer.inputs;
  const int place = output >= layer.outputs  ? width * width + own - layer.outputs * layer.inputs
                    : p.plan.on_tensor_cores ? sm80::sum_index(width, output, input)
                                             : output * width + input;
  double total = 0;
  for (int block = threadIdx.y; block < p.plan.blocks; block += blockDim.y) {
    total += p.sums.as<A>()[(block * p.network.depth + depth) * p.plan.sums_per_layer() + place];
  }
  total = sum_thread_column<kThreads>(total);
  if (threadIdx.y == 0 && blockIdx.x * blockDim.x + threadIdx.x < parameters)
    write(p.grad_parameters, parameter, A(total));
}

Plan plan_for(const Gpu& gpu, const Network& network, DType dtype, int64_t rows) {
  int widest = larger(network.layers[0].inputs, sm80::kChunk);
  for (int depth = 0; depth < network.depth; ++depth) widest = larger(widest, network.layers[depth].outputs);
  Plan plan{.on_tensor_cores = size_of(dtype) == 2 && best_path(gpu) != Path::simt, .width = next_power_of_two(widest)};
  const int tile_rows = plan.on_tensor_cores ? sm80::kTileRows : simt::tile_rows(size_of(accumulator_of(dtype)));
  plan.blocks = smaller(ceil_div(rows, tile_rows), kBlocksPerMultiprocessor * gpu.multiprocessors);
  if (plan.on_tensor_cores && sm80::backward_shared_bytes(plan.width, network.depth - 1) > kMaxSharedBytes) {
    plan.stash_elements = int64_t{plan.blocks} * (network.depth - 1) * tile_rows * plan.width;
  }
  return plan;
}

static void pack_parameters(const Gpu& gpu, const Params& p) {
  const int weights = p.network.depth * p.plan.width * p.plan.width;
  with_float_type(p.x.dtype, [&]<typename T>(T) {
    launch(pack_kernel<T>, gpu, {.blocks = weights / kThreads, .threads = kThreads}, p);
  });
}

void forward(const Gpu& gpu, const Params& p) {
  pack_parameters(gpu, p);
  (p.plan.on_tensor_cores ? sm80::forward : simt::forward)(gpu, p);
}

void backward(const Gpu& gpu, const Params& p) {
  pack_parameters(gpu, p);
  if (p.sums)
    fill_zero(gpu, p.sums.data,
              int64_t{p.plan.blocks} * p.network.depth * p.plan.sums_per_layer() * size_of(p.sums.dtype));
  (p.plan.on_tensor_cores ? sm80::backward : simt::backward)(gpu, p);
  if (!p.grad_parameters) return;
  const Layer& last = p.network.layers[p.network.depth - 1];
  const int parameters = last.first_parameter + last.outputs * (last.inputs + bool(last.bias));
  launch(p.x.dtype == DType::f64 ? add_blocks_kernel<double> : add_blocks_kernel<float>, gpu,
         {.blocks = ceil_div(parameters, kWarpSize), .threads = kWarpSize, .thread_rows = kThreads / kWarpSize}, p,
         parameters);
}

void backward_to_hidden(const Gpu& gpu, const Params& p, Buffer hidden, Buffer grad_hidden) {
  pack_parameters(gpu, p);
  sm80::backward_to_hidden(gpu, p, hidden, grad_hidden);
}

}  // namespace fastops::narrow_mlp
