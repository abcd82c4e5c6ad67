// 16-byte accesses at scattered places.
#pragma once

#include "common/memory.cuh"
#include "sparse/sparse.h"

namespace fastops::sparse {

// A test of alignment at each load would keep the loads from being issued together, so the host makes it once.
template <bool kAligned, typename T>
FASTOPS_DEVICE Packed<T, kVectorWidth<T>> load_vector(const T* address, int count) {
  if constexpr (kAligned) {
    return load_aligned<kVectorWidth<T>>(address);
  } else {
    return load_packed<kVectorWidth<T>>(address, count);
  }
}

inline bool has_aligned_rows(Buffer matrix, int64_t width) {
  return (reinterpret_cast<uintptr_t>(matrix.data) | width * size_of(matrix.dtype)) % 16 == 0;
}

}  // namespace fastops::sparse
