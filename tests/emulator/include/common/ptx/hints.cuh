#pragma once

#include "common/ptx/scalar.cuh"

namespace fastops::ptx {

template <typename A>
A pinned(A value) {
  return value;
}

inline void prefetch_range(const void*, int, int, int) {}

template <typename Vector>
Vector load_evicting_first(const Vector* address) {
  return *address;
}

}  // namespace fastops::ptx
