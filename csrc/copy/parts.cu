// Copies several arrays in one launch, each to its own place, in one dtype.
//
// A block takes a run of one part, and a thread two vectors of it. Bound by memory.
#include "common/memory.cuh"
#include "common/runtime/launch.cuh"
#include "copy/copy.h"

namespace fastops {

constexpr int kPartThreads = 256, kPartVectors = 2, kPartWidth = 8, kPartsPerLaunch = 8;
constexpr int kRunSize = kPartThreads * kPartVectors * kPartWidth;

struct Parts {
  Part at[kPartsPerLaunch];
  int64_t first_blocks[kPartsPerLaunch];
  int count = 0;
};

template <typename Out, typename In>
__global__ void __launch_bounds__(kPartThreads) copy_parts_kernel(const __grid_constant__ Parts parts) {
  int index = parts.count - 1;
  while (parts.first_blocks[index] > blockIdx.x) --index;
  const Part& part = parts.at[index];
  const int64_t start = (blockIdx.x - parts.first_blocks[index]) * kRunSize;
  const int size = smaller(part.size - start, kRunSize);
  const auto place = [](int v) -> int { return (v * kPartThreads + threadIdx.x) * kPartWidth; };

  ptx::await_previous_kernel();
  Packed<In, kPartWidth> loaded[kPartVectors];
  FASTOPS_UNROLL
  for (int v = 0; v < kPartVectors; ++v)
    loaded[v] = load_packed<kPartWidth>(part.source.as<In>() + start + place(v), size - place(v));
  FASTOPS_UNROLL
  for (int v = 0; v < kPartVectors; ++v)
    store(static_cast<Out*>(part.out) + start + place(v), loaded[v].unpack(), size - place(v));
}

void copy_parts(const Gpu& gpu, DType out_dtype, std::span<const Part> parts) {
  for (size_t next = 0; next < parts.size();) {
    const DType from = parts[next].source.dtype;
    Parts batch;
    int64_t blocks = 0;
    for (; next < parts.size() && batch.count < kPartsPerLaunch && parts[next].source.dtype == from; ++next) {
      batch.at[batch.count] = parts[next], batch.first_blocks[batch.count++] = blocks;
      blocks += ceil_div(parts[next].size, kRunSize);
    }
    with_float_type(out_dtype, [&]<typename Out>(Out) {
      with_float_type(from, [&]<typename In>(In) {
        if constexpr (std::is_same_v<Accumulator<Out>, Accumulator<In>>) {
          launch(copy_parts_kernel<Out, In>, gpu, {.blocks = blocks, .threads = kPartThreads, .starts_early = true},
                 batch);
        }
      });
    });
  }
}

}  // namespace fastops
