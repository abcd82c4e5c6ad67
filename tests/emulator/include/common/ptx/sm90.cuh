#pragma once

#include "common/math.cuh"
#include "common/ptx/sm80.cuh"
#include "common/runtime/tensor_map.h"

namespace fastops::ptx {

constexpr bool kHasSm90 = true;

// The 128-byte swizzle acts on the bits of a shared-memory address.
inline uint32_t swizzled(uint32_t address) { return address ^ (address >> 7 & 7) << 4; }

template <typename T>
T* twin_in_block(T* mine, int rank) {
  return reinterpret_cast<T*>(emulator::block_of_cluster(rank).shared + shared_address(mine));
}

struct alignas(8) Mbarrier {
  uint16_t phase : 1, arrivals : 15;
  int16_t pending;
  int32_t bytes;

  void init(int count) { *this = {0, static_cast<uint16_t>(count), static_cast<int16_t>(count), 0}; }
  void arrive() { update(1, 0); }
  void arrive_in_block(int rank) { twin_in_block(this, rank)->arrive(); }
  void arrive_expecting(int expected) { update(1, expected); }
  // The copies land at once, as TMA's loads do.
  void arrive_after_copies() { commit_copies(), await_copies<0>(), arrive(); }

  void wait(int parity) {
    while (phase == parity) emulator::sleep_until_changed(*reinterpret_cast<uint64_t*>(this));
  }

  void update(int arrived, int more_bytes) {
    pending -= arrived, bytes += more_bytes;
    if (pending < 0) emulator::fail("too many arrivals at an mbarrier");
    if (pending == 0 && bytes == 0) phase ^= 1, pending = arrivals;
  }
};

// Lands at once, which exposes a buffer that is reused too early.
template <typename A>
void send_to_block(int rank, A* place, A value, Mbarrier& barrier) {
  *twin_in_block(place, rank) = value;
  twin_in_block(&barrier, rank)->update(0, -static_cast<int>(sizeof(A)));
}

inline void publish_barriers() {}
inline void sync_cluster() { emulator::sync_cluster(); }
inline void prefetch(const TensorMap&) {}
inline bool elect_one() { return emulator::current->lane == 0; }

template <int>
void shrink_registers() {}
template <int>
void grow_registers() {}

inline int rows_in_box(const TensorMap& map) { return map.box_rows * map.box_depths[0] * map.box_depths[1]; }

// Where a row of the box at `at` lies in the tensor, or null if it is out of bounds.
inline char* box_row(const TensorMap& map, Coordinates at, int row) {
  const int plane = row / map.box_rows;
  const int in_box[3] = {row % map.box_rows, plane % map.box_depths[0], plane / map.box_depths[0]};
  auto* data = static_cast<char*>(const_cast<void*>(map.data));
  for (int dim = 0; dim < 3; ++dim) {
    const int index = at[dim + 1] + in_box[dim] * map.steps[dim];
    if (index < 0 || index >= map.sizes[dim + 1]) return nullptr;
    data += index * map.strides[dim] * size_of(map.dtype);
  }
  return data;
}

// Calls visit(in shared memory, in the tensor) for each element of the box. The second is null if it is out of bounds.
template <typename Visit>
void each_in_box(char* shared, uint32_t address, const TensorMap& map, Coordinates at, Visit visit) {
  if (address % 1024) emulator::fail("a TMA box is not aligned for its swizzle");
  if (map.outermost_size) emulator::fail("four coordinates for a tensor of five dimensions");
  with_float_type(map.dtype, [&]<typename T>(T) {
    for (int row = 0; row < rows_in_box(map); ++row) {
      T* data = reinterpret_cast<T*>(box_row(map, at, row));
      for (int col = 0; col < int(128 / sizeof(T)); ++col) {
        visit(*reinterpret_cast<T*>(shared + swizzled(address + 128 * row + sizeof(T) * col)),
              data && at[0] + col < map.sizes[0] ? data + at[0] + col : nullptr);
      }
    }
  });
}

// Lands at once, which exposes a stage that was released too early.
inline void deliver_box(char* shared, uint32_t address, const TensorMap& map, Coordinates at, Mbarrier& barrier) {
  each_in_box(shared, address, map, at, [&]<typename T>(T& place, T* element) {
    place = element ? *element : T{};
    if constexpr (std::is_same_v<T, float>) {
      if (map.rounds_to_tf32) place = __uint_as_float(round_to_tf32(__builtin_bit_cast(uint32_t, place)));
    }
  });
  barrier.update(0, -128 * rows_in_box(map));
}

inline void tma_load(void* destination, const TensorMap& map, Coordinates at, Mbarrier& barrier) {
  deliver_box(emulator::current->block->shared, shared_address(destination), map, at, barrier);
}

inline void tma_load_to_pair(void* destination, const TensorMap& map, Coordinates at, Mbarrier& barrier) {
  for (int rank = 0; rank < 2; ++rank) {
    deliver_box(emulator::block_of_cluster(rank).shared, shared_address(destination), map, at,
                *twin_in_block(&barrier, rank));
  }
}

// The four dimensions at one place of the fifth. They are empty if that is out of bounds.
inline TensorMap slice_of(TensorMap map, int outermost) {
  if (!map.outermost_size) emulator::fail("five coordinates for a tensor of four dimensions");
  if (outermost < 0 || outermost >= map.outermost_size) map.sizes[1] = 0;
  map.data = static_cast<const char*>(map.data) + outermost * map.outermost_stride * size_of(map.dtype);
  map.outermost_size = 0;
  return map;
}

inline void tma_load_5d(void* destination, const TensorMap& map, Coordinates5 at, Mbarrier& barrier) {
  tma_load(destination, slice_of(map, at.outermost), at.inner, barrier);
}

inline void tma_load_5d_to_pair(void* destination, const TensorMap& map, Coordinates5 at, Mbarrier& barrier) {
  tma_load_to_pair(destination, slice_of(map, at.outermost), at.inner, barrier);
}

inline void check_range(const void* a, const void* b, int bytes) {
  if ((reinterpret_cast<uintptr_t>(a) | reinterpret_cast<uintptr_t>(b) | bytes) % 16)
    emulator::fail("misaligned bulk copy");
}

inline void bulk_load(void* destination, const void* source, int bytes, Mbarrier& barrier) {
  check_range(destination, source, bytes);
  std::memcpy(destination, source, bytes);
  barrier.update(0, -bytes);
}

inline void store_matrices(uint32_t row_address, const uint32_t (&m)[4]) {
  struct Operands {
    const uint32_t* values;
    uint32_t* row;
  } mine{m, reinterpret_cast<uint32_t*>(emulator::shared_pointer(row_address, 16))};
  emulator::collective(mine, [](Operands** lanes) {
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 4; ++i) lanes[8 * i + lane / 4]->row[lane % 4] = lanes[lane]->values[i];
    }
  });
}

inline void store_matrices_transposed(uint32_t column_address, const uint32_t (&m)[4]) {
  struct Operands {
    const uint32_t* values;
    uint16_t* column;
  } mine{m, reinterpret_cast<uint16_t*>(emulator::shared_pointer(column_address, 16))};
  emulator::collective(mine, [](Operands** lanes) {
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 8; ++i) {
        lanes[i / 2 * 8 + lane % 4 * 2 + i % 2]->column[lane / 4] = lanes[lane]->values[i / 2] >> i % 2 * 16;
      }
    }
  });
}

inline void publish_shared_writes() {}

// Reads shared memory only at the wait, and never if the thread exits first.
inline void tma_store(const TensorMap& map, Coordinates at, const void* source, bool adds = false) {
  const uint32_t address = shared_address(source);
  emulator::current->queues->stores.add([=] {
    each_in_box(emulator::current->block->shared, address, map, at, [=]<typename T>(T& value, T* element) {
      if (element) *element = adds ? fastops::narrow<T>(fastops::widen(*element) + fastops::widen(value)) : value;
    });
  });
}

inline void tma_store_5d(const TensorMap& map, Coordinates5 at, const void* source) {
  tma_store(slice_of(map, at.outermost), at.inner, source);
}

inline void tma_store_once(const TensorMap& map, Coordinates at, const void* source) {
  if (elect_one()) tma_store(map, at, source);
}

inline void tma_add_once(const TensorMap& map, Coordinates at, const void* source) {
  if (elect_one()) tma_store(map, at, source, true);
}

inline void bulk_store(void* destination, const void* source, int bytes) {
  check_range(destination, source, bytes);
  emulator::current->queues->stores.add([=] { std::memcpy(destination, source, bytes); });
}

inline void bulk_add(float* destination, const float* source, int bytes) {
  check_range(destination, source, bytes);
  emulator::current->queues->stores.add([=] {
    for (int i = 0; i < bytes / 4; ++i) destination[i] += source[i];
  });
}

inline void commit_stores() { emulator::current->queues->stores.commit(); }

template <int kPending>
void await_store_reads() {
  emulator::current->queues->stores.await(kPending);
}

inline void await_stores() { await_store_reads<0>(); }

inline void set_flag(uint32_t* flag, uint32_t value) { *flag = value; }

inline uint32_t claim_flag(uint32_t* flag, uint32_t value) {
  const uint32_t seen = *flag;
  if (seen == 0) *flag = value;
  return seen;
}

// Blocks run one after another, so a flag that is not yet set never will be.
inline void await_flag(const uint32_t* flag, uint32_t value) {
  if (*flag != value) emulator::fail("a block waits for a flag that no earlier block has set");
}

inline emulator::Rendezvous& named_barrier(int id, int threads) {
  emulator::Rendezvous& barrier = emulator::current->block->named[id];
  barrier.members = threads;
  return barrier;
}

inline void wait_at_barrier(int id, int threads) { emulator::sync(named_barrier(id, threads)); }
inline void pass_barrier(int id, int threads) { emulator::arrive(named_barrier(id, threads)); }

}  // namespace fastops::ptx
