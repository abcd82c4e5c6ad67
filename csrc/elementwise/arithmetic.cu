// Broadcasting a + b and a * b.
#include "common/map.cuh"
#include "elementwise/elementwise.h"

namespace fastops {

struct Add {
  template <typename A>
  FASTOPS_DEVICE A operator()(A a, A b) const {
    return a + b;
  }
};

struct Multiply {
  template <typename A>
  FASTOPS_DEVICE A operator()(A a, A b) const {
    return a * b;
  }
};

template <typename Function>
static void combine(const Gpu& gpu, const Shape& shape, const Strided& out, const Strided& a, const Strided& b) {
  with_mixed_types(a.buffer.dtype, b.buffer.dtype, [&]<typename T, typename U>(T, U) {
    if constexpr (sizeof(T) >= sizeof(U)) launch_map<MapTypes<T, T, U>>(gpu, shape, Function{}, out, a, b);
  });
}

void add(const Gpu& gpu, const Shape& shape, const Strided& out, const Strided& a, const Strided& b) {
  combine<Add>(gpu, shape, out, a, b);
}

void mul(const Gpu& gpu, const Shape& shape, const Strided& out, const Strided& a, const Strided& b) {
  combine<Multiply>(gpu, shape, out, a, b);
}

}  // namespace fastops
