// outputs = function(inputs...), element by element, over any strides: the base of every elementwise op.
//
// A thread takes two 16-byte vectors along the innermost dimension, and issues all its loads before it computes. Bound
// by memory: each operand moves once.
#pragma once

#include "common/memory.cuh"
#include "common/runtime/launch.cuh"
#include "common/strided.h"

namespace fastops {

constexpr int kMapThreads = 256;
constexpr int kMapVectorsPerThread = 2;

template <int kOperands>
int64_t count_vectors(const IndexSpace<kOperands>& space, int width) {
  int64_t vectors = ceil_div(space.sizes[0], width);
  for (int dim = 1; dim < space.rank; ++dim) vectors *= space.sizes[dim];
  return vectors;
}

// Where a vector lies in each operand, and how many of its elements exist.
template <int kOperands>
struct MapPlace {
  int64_t offsets[kOperands];
  int count;
};

template <int kWidth, int kOperands>
FASTOPS_DEVICE MapPlace<kOperands> locate_vector(const IndexSpace<kOperands>& space, uint64_t vector) {
  MapPlace<kOperands> place{};
  uint64_t extent = ceil_div(uint64_t(space.sizes[0]), kWidth);
  uint64_t rest = space.rank == 1 ? 0 : vector / extent;
  const int64_t column = (vector - rest * extent) * kWidth;
  FASTOPS_UNROLL
  for (int i = 0; i < kOperands; ++i) place.offsets[i] = column * space.strides[i][0];
  for (int dim = 1; dim < space.rank; ++dim) {
    extent = space.sizes[dim];
    const uint64_t outer = dim + 1 == space.rank ? 0 : rest / extent;
    FASTOPS_UNROLL
    for (int i = 0; i < kOperands; ++i) place.offsets[i] += (rest - outer * extent) * space.strides[i][dim];
    rest = outer;
  }
  place.count = smaller(space.sizes[0] - column, kWidth);
  return place;
}

// The last input may have a type of its own, which is all that mixed precision asks for.
template <typename OutType, typename InType = OutType, typename LastType = InType>
struct MapTypes {
  using Out = OutType;
  using In = InType;
  using Last = LastType;
  static constexpr int kWidth = smaller(kVectorWidth<Out, In>, kVectorWidth<Last>);
};

// A function that sets kChooses stands for several, of which its choose() picks one at run time. They share one
// kernel, whose addressing is most of its code.
template <typename Function, typename Visit>
FASTOPS_DEVICE void with_chosen(const Function& function, Visit&& visit) {
  if constexpr (requires { Function::kChooses; }) {
    function.choose(visit);
  } else {
    visit(function);
  }
}

// Function is called with one to three scalars, and returns a scalar, or a Vec with one entry per output.
template <typename Types, int kOutputs, int kInputs, typename Function>
__global__ void __launch_bounds__(kMapThreads, kOutputs > 1 ? 2 : 0)
    map_kernel(const __grid_constant__ IndexSpace<kOutputs + kInputs> space, int64_t vectors, Function function) {
  using Out = typename Types::Out;
  using In = typename Types::In;
  using Last = typename Types::Last;
  constexpr int kWidth = Types::kWidth, kLast = kOutputs + kInputs - 1;

  ptx::await_previous_kernel();
  MapPlace<kOutputs + kInputs> places[kMapVectorsPerThread];
  Packed<In, kWidth> inputs[kMapVectorsPerThread][2];
  Packed<Last, kWidth> last_inputs[kMapVectorsPerThread];
  FASTOPS_UNROLL
  for (int v = 0; v < kMapVectorsPerThread; ++v) {
    const int64_t vector = (int64_t{blockIdx.x} * kMapVectorsPerThread + v) * kMapThreads + threadIdx.x;
    places[v] = locate_vector<kWidth>(space, vector);
    if (vector >= vectors) places[v].count = 0;
    const auto fetch = [&]<typename T>(T, int operand) {
      return load_packed<kWidth>(static_cast<const T*>(space.data[operand]) + places[v].offsets[operand],
                                 places[v].count, space.strides[operand][0]);
    };
    FASTOPS_UNROLL
    for (int i = 0; i < kInputs - 1; ++i) inputs[v][i] = fetch(In{}, kOutputs + i);
    last_inputs[v] = fetch(Last{}, kLast);
  }

  FASTOPS_UNROLL
  for (int v = 0; v < kMapVectorsPerThread; ++v) {
    Vec<Accumulator<Out>, kWidth> outputs[kOutputs];
    with_chosen(function, [&](auto chosen) FASTOPS_INLINE {
      FASTOPS_UNROLL
      for (int e = 0; e < kWidth; ++e) {
        const auto result = [&] {
          const auto last = last_inputs[v].unpack()[e];
          if constexpr (kInputs == 1) return chosen(last);
          if constexpr (kInputs == 2) return chosen(inputs[v][0].unpack()[e], last);
          if constexpr (kInputs == 3) return chosen(inputs[v][0].unpack()[e], inputs[v][1].unpack()[e], last);
        }();
        if constexpr (kOutputs == 1) {
          outputs[0][e] = result;
        } else {
          FASTOPS_UNROLL
          for (int i = 0; i < kOutputs; ++i) outputs[i][e] = result[i];
        }
      }
    });
    FASTOPS_UNROLL
    for (int i = 0; i < kOutputs; ++i) {
      store(static_cast<Out*>(space.data[i]) + places[v].offsets[i], outputs[i], places[v].count, space.strides[i][0]);
    }
  }
}

// The operands are the outputs, then the inputs.
template <typename Types, int kOutputs = 1, typename Function, typename... Operands>
void launch_map(const Gpu& gpu, const Shape& shape, Function function, const Operands&... operands) {
  constexpr int kOperands = sizeof...(Operands);
  const IndexSpace<kOperands> space(shape, {&operands...});
  const int64_t vectors = count_vectors(space, Types::kWidth);
  launch(
      map_kernel<Types, kOutputs, kOperands - kOutputs, Function>, gpu,
      {.blocks = ceil_div(vectors, kMapThreads * kMapVectorsPerThread), .threads = kMapThreads, .starts_early = true},
      space, vectors, function);
}

}  // namespace fastops
