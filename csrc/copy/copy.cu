// out = source, across strides and dtypes.
#include "copy/copy.h"

#include "common/map.cuh"
#include "copy/transpose.cuh"

namespace fastops {

struct Identity {
  template <typename A>
  FASTOPS_DEVICE A operator()(A x) const {
    return x;
  }
};

void copy(const Gpu& gpu, const Shape& shape, const Strided& out, const Strided& source) {
  const IndexSpace<2> space(shape, {&out, &source});
  const auto run = [&]<typename Out, typename In>(Out, In) {
    if (const std::optional<Transpose> transpose = as_transpose(space))
      return launch_transpose<Out, In>(gpu, *transpose);
    launch_map<MapTypes<Out, In>>(gpu, shape, Identity{}, out, source);
  };
  const DType to = out.buffer.dtype, from = source.buffer.dtype;
  if (to == from && size_of(to) == 4) return run(int32_t{}, int32_t{});
  if (to == from && size_of(to) == 8) return run(int64_t{}, int64_t{});
  with_float_type(to, [&]<typename Out>(Out) {
    with_float_type(from, [&]<typename In>(In) {
      if constexpr (is_half<Out> || !std::is_same_v<Out, In>) run(Out{}, In{});
    });
  });
}

}  // namespace fastops
