#pragma once

#include "common/ptx/sm90.cuh"

namespace fastops::ptx {

// Lands at once, which exposes a buffer that is reused too early.
template <typename A>
void send_to_block(int rank, A* place, A value, Mbarrier& barrier) {
  *twin_in_block(place, rank) = value;
  twin_in_block(&barrier, rank)->update(0, -static_cast<int>(sizeof(A)));
}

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
