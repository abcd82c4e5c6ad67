// out = the parts, one after another, in out's dtype
//
// A block takes a run of one part, and a thread two vectors of it. Bound by memory.
#include "common/memory.cuh"
#include "common/runtime/launch.cuh"
#include "copy/copy.h"

namespace fastops {

constexpr int kJoinThreads = 256, kJoinVectors = 2, kJoinWidth = 8, kPartsPerLaunch = 8;
constexpr int kRunSize = kJoinThreads * kJoinVectors * kJoinWidth;

struct Joint {
  Part source;
  int64_t offset, first_block;
};

struct Joints {
  Joint at[kPartsPerLaunch];
  int count = 0;
};

template <typename Out, typename In>
__global__ void __launch_bounds__(kJoinThreads) join_kernel(const __grid_constant__ Joints joints, Out* out) {
  int part = joints.count - 1;
  while (joints.at[part].first_block > blockIdx.x) --part;
  const Joint& joint = joints.at[part];
  const int64_t start = (blockIdx.x - joint.first_block) * kRunSize;
  const int size = smaller(joint.source.size - start, kRunSize);
  const auto place = [](int v) -> int { return (v * kJoinThreads + threadIdx.x) * kJoinWidth; };

  ptx::await_previous_kernel();
  Packed<In, kJoinWidth> loaded[kJoinVectors];
  FASTOPS_UNROLL
  for (int v = 0; v < kJoinVectors; ++v)
    loaded[v] = load_packed<kJoinWidth>(joint.source.buffer.as<In>() + start + place(v), size - place(v));
  FASTOPS_UNROLL
  for (int v = 0; v < kJoinVectors; ++v)
    store(out + joint.offset + start + place(v), loaded[v].unpack(), size - place(v));
}

void join(const Gpu& gpu, Buffer out, std::span<const Part> parts) {
  int64_t offset = 0;
  for (size_t next = 0; next < parts.size();) {
    const DType from = parts[next].buffer.dtype;
    Joints joints;
    int64_t blocks = 0;
    for (; next < parts.size() && joints.count < kPartsPerLaunch && parts[next].buffer.dtype == from; ++next) {
      joints.at[joints.count++] = {parts[next], offset, blocks};
      offset += parts[next].size, blocks += ceil_div(parts[next].size, kRunSize);
    }
    with_float_type(out.dtype, [&]<typename Out>(Out) {
      with_float_type(from, [&]<typename In>(In) {
        if constexpr (std::is_same_v<Accumulator<Out>, Accumulator<In>>) {
          launch(join_kernel<Out, In>, gpu, {.blocks = blocks, .threads = kJoinThreads, .starts_early = true}, joints,
                 out.as<Out>());
        }
      });
    });
  }
}

}  // namespace fastops
