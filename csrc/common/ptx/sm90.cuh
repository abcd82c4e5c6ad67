// Hopper's asynchronous machinery: mbarriers, TMA, clusters and register reallocation.
#pragma once

#include "common/ptx/sm80.cuh"
#include "common/runtime/tensor_map.h"

namespace fastops::ptx {

#if !defined(__CUDA_ARCH__) || defined(__CUDA_ARCH_FEAT_SM90_ALL)
constexpr bool kHasSm90 = true;
#else
constexpr bool kHasSm90 = false;
#endif

// Lives in shared memory. A phase ends when all its arrivals, and all the bytes it was told to expect, are in.
struct Mbarrier {
  uint64_t state;

  FASTOPS_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  FASTOPS_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives at this barrier's twin in another block of the cluster.
  FASTOPS_DEVICE void arrive_in_block(int rank) {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
        "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(shared_address(this)),
        "r"(rank)
        : "memory");
  }

  FASTOPS_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Arrives when this thread's cp.async copies so far have landed. It does not wait for them.
  FASTOPS_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Returns once the phase with this parity has ended. A fresh barrier lets parity 1 through.
  FASTOPS_DEVICE void wait(int parity) {
    for (int tries = 0; !try_wait(parity); ++tries) {
#ifdef FASTOPS_BOUNDED_WAITS
      if (tries > 1 << 20) __trap();
#endif
    }
  }

  FASTOPS_DEVICE bool try_wait(int parity) {
    uint32_t done;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
    return done;
  }
};

// Makes initialised barriers visible to TMA and to the cluster; a synchronisation must follow.
FASTOPS_DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

FASTOPS_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;\n\tbarrier.cluster.wait.aligned;" ::: "memory");
}

// Stores to the twin of `place` in block `rank`, and reports the bytes to the twin of `barrier`. Unlike a cluster
// barrier, this does not wait for the thread's stores to global memory.
FASTOPS_DEVICE void send_to_block(int rank, float* place, float value, Mbarrier& barrier) {
  asm volatile(
      "{ .reg .b32 place, barrier; mapa.shared::cluster.u32 place, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [place], %3, [barrier]; }" ::"r"(
          shared_address(place)),
      "r"(shared_address(&barrier)), "r"(rank), "f"(value)
      : "memory");
}

FASTOPS_DEVICE void send_to_block(int rank, double* place, double value, Mbarrier& barrier) {
  asm volatile(
      "{ .reg .b32 place, barrier; mapa.shared::cluster.u32 place, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.f64 [place], %3, [barrier]; }" ::"r"(
          shared_address(place)),
      "r"(shared_address(&barrier)), "r"(rank), "d"(value)
      : "memory");
}

FASTOPS_DEVICE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// Loads the box at `at` and reports its bytes to `barrier`. Elements out of bounds arrive as zeros.
FASTOPS_DEVICE void tma_load(void* destination, const TensorMap& map, Coordinates at, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(shared_address(destination)),
      "l"(&map), "r"(shared_address(&barrier)), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3])
      : "memory");
}

// The same, delivered to both blocks of a cluster of two.
FASTOPS_DEVICE void tma_load_to_pair(void* destination, const TensorMap& map, Coordinates at, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(shared_address(destination)),
      "l"(&map), "r"(shared_address(&barrier)), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "h"(uint16_t{3})
      : "memory");
}

// The same two, in five dimensions.
FASTOPS_DEVICE void tma_load_5d(void* destination, const TensorMap& map, Coordinates5 at, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(shared_address(destination)),
      "l"(&map), "r"(shared_address(&barrier)), "r"(at.inner[0]), "r"(at.inner[1]), "r"(at.inner[2]), "r"(at.inner[3]),
      "r"(at.outermost)
      : "memory");
}

FASTOPS_DEVICE void tma_load_5d_to_pair(void* destination, const TensorMap& map, Coordinates5 at, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;" ::"r"(shared_address(destination)),
      "l"(&map), "r"(shared_address(&barrier)), "r"(at.inner[0]), "r"(at.inner[1]), "r"(at.inner[2]), "r"(at.inner[3]),
      "r"(at.outermost), "h"(uint16_t{3})
      : "memory");
}

// Loads a range of bytes. The size and both addresses are multiples of 16.
FASTOPS_DEVICE void bulk_load(void* destination, const void* source, int bytes, Mbarrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(destination)),
               "l"(source), "r"(bytes), "r"(shared_address(&barrier))
               : "memory");
}

// The inverse of load_matrices().
FASTOPS_DEVICE void store_matrices(uint32_t row_address, const uint32_t (&m)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address), "r"(m[0]),
               "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
}

// The inverse of load_matrices<true>(): lane 8i + c gives the address of column c of matrix i.
FASTOPS_DEVICE void store_matrices_transposed(uint32_t column_address, const uint32_t (&m)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(column_address),
               "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
}

// Makes this thread's writes to shared memory visible to TMA and wgmma.
FASTOPS_DEVICE void publish_shared_writes() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Stores the part of the box at `at` that is in bounds.
FASTOPS_DEVICE void tma_store(const TensorMap& map, Coordinates at, const void* source) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];" ::"l"(&map),
               "r"(shared_address(source)), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3])
               : "memory");
}

FASTOPS_DEVICE void tma_store_5d(const TensorMap& map, Coordinates5 at, const void* source) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5, %6}], [%1];" ::"l"(&map),
               "r"(shared_address(source)), "r"(at.inner[0]), "r"(at.inner[1]), "r"(at.inner[2]), "r"(at.inner[3]),
               "r"(at.outermost)
               : "memory");
}

// tma_store(), called by a whole warp and done by one of its lanes. A branch around the store would wait for it to
// issue.
FASTOPS_DEVICE void tma_store_once(const TensorMap& map, Coordinates at, const void* source) {
  asm volatile(
      "{ .reg .pred elected; elect.sync _|elected, 0xffffffff;"
      "@elected cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1]; }" ::"l"(&map),
      "r"(shared_address(source)), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3])
      : "memory");
}

// Like tma_store_once(), but adds to what is there, in the map's dtype.
FASTOPS_DEVICE void tma_add_once(const TensorMap& map, Coordinates at, const void* source) {
  asm volatile(
      "{ .reg .pred elected; elect.sync _|elected, 0xffffffff;"
      "@elected cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.tile.bulk_group"
      " [%0, {%2, %3, %4, %5}], [%1]; }" ::"l"(&map),
      "r"(shared_address(source)), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3])
      : "memory");
}

// The inverse of bulk_load().
FASTOPS_DEVICE void bulk_store(void* destination, const void* source, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(destination),
               "r"(shared_address(source)), "r"(bytes)
               : "memory");
}

// Adds a range of shared memory to global memory, atomically for each float. It counts as a store.
FASTOPS_DEVICE void bulk_add(float* destination, const float* source, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(destination),
               "r"(shared_address(source)), "r"(bytes)
               : "memory");
}

FASTOPS_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's groups of stores still read shared memory.
template <int kPending>
FASTOPS_DEVICE void await_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Waits until all of this thread's stores have reached global memory.
FASTOPS_DEVICE void await_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// A flag in global memory, by which one block hands its finished stores to another.
FASTOPS_DEVICE void set_flag(uint32_t* flag, uint32_t value) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

// Sets a flag that is zero to `value`, and returns what it was.
FASTOPS_DEVICE uint32_t claim_flag(uint32_t* flag, uint32_t value) {
  asm volatile("atom.acquire.gpu.global.cas.b32 %0, [%1], 0, %0;" : "+r"(value) : "l"(flag) : "memory");
  return value;
}

FASTOPS_DEVICE void await_flag(const uint32_t* flag, uint32_t value) {
  for (uint32_t seen, tries = 0;; ++tries) {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory");
    if (seen == value) return;
#ifdef FASTOPS_BOUNDED_WAITS
    if (tries > 1 << 22) __trap();
#endif
  }
}

// Barriers 1 to 15 join `threads` threads of a block, of which only some need wait. Barrier 0 is __syncthreads().
FASTOPS_DEVICE void wait_at_barrier(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

FASTOPS_DEVICE void pass_barrier(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// True in one lane of a converged warp. Unlike a test of the lane number, it lets the compiler keep the code that
// follows in uniform registers.
FASTOPS_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// A whole warpgroup gives registers to the block's pool, or takes them from it.
template <int kRegisters>
FASTOPS_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
FASTOPS_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace fastops::ptx
