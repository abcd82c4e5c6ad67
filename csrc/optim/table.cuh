// One launch for many tensors: their addresses travel as a kernel argument, and each block looks up its chunk.
#pragma once

#include "common/memory.cuh"
#include "common/runtime/launch.cuh"
#include "optim/optim.h"

namespace fastops {

constexpr int kTableThreads = 256;

template <int kArrays>
struct Table {
  static constexpr int kCapacity = 256;  // Kernel arguments end at 32 KB.

  Bundle<kArrays> bundles[kCapacity];
  int chunks_before[kCapacity + 1] = {0};
  int count = 0;

  constexpr int chunks() const { return chunks_before[count]; }
};

// A thread takes kWidth elements at a time.
template <int kWidth, int kArrays>
struct Chunk {
  const Bundle<kArrays>* bundle;
  int64_t start;
  int size;

  // The chunk of this block.
  FASTOPS_DEVICE explicit Chunk(const Table<kArrays>& table) {
    int low = 0, high = table.count;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      (table.chunks_before[middle] <= static_cast<int>(blockIdx.x) ? low : high) = middle;
    }
    bundle = &table.bundles[low];
    start = int64_t{blockIdx.x - table.chunks_before[low]} * kChunkElements;
    size = smaller(bundle->size - start, kChunkElements);
  }

  // Calls visit(offset) for each of this thread's vectors. With kWholeWarps, some may lie past the end.
  template <bool kWholeWarps = false, typename Visit>
  FASTOPS_DEVICE void each(Visit&& visit) const {
    const int end = kWholeWarps ? round_up(size, kWarpSize * kWidth) : size;
    for (int at = threadIdx.x * kWidth; at < end; at += kTableThreads * kWidth) visit(at);
  }

  template <typename T>
  FASTOPS_DEVICE Packed<T, kWidth> load(int array, int at) const {
    return load_packed<kWidth>(static_cast<const T*>(bundle->arrays[array]) + start + at, size - at);
  }

  template <typename T>
  FASTOPS_DEVICE void store(int array, int at, const Vec<Accumulator<T>, kWidth>& values) const {
    store_packed(array, at, pack<T>(values));
  }

  template <typename T>
  FASTOPS_DEVICE void store_packed(int array, int at, const Packed<T, kWidth>& values) const {
    fastops::store_packed(static_cast<T*>(bundle->arrays[array]) + start + at, values, size - at);
  }
};

// Calls visit(T{}, table) until every bundle has been in a table with others of its dtype.
template <int kArrays, typename Visit>
void for_each_table(const std::vector<Bundle<kArrays>>& bundles, Visit&& visit) {
  for (DType dtype : {DType::f16, DType::bf16, DType::f32, DType::f64}) {
    Table<kArrays> table;
    const auto flush = [&] {
      if (table.count > 0) with_float_type(dtype, [&](auto type) { visit(type, table); });
      table.count = 0;
    };
    for (const auto& bundle : bundles) {
      if (bundle.dtype != dtype) continue;
      table.bundles[table.count] = bundle;
      table.chunks_before[table.count + 1] = table.chunks() + ceil_div(bundle.size, kChunkElements);
      if (++table.count == table.kCapacity) flush();
    }
    flush();
  }
}

// For one number, such as a learning rate or a norm, whose dtype has no bearing on the arithmetic.
FASTOPS_DEVICE double read_scalar(Buffer scalar) {
  return scalar.dtype == DType::f64 ? read<double>(scalar, 0) : read<float>(scalar, 0);
}

// NaN is passed on, as torch does.
template <typename A>
FASTOPS_DEVICE A clipping_factor(Buffer norm, double max_norm) {
  const A factor = A(max_norm) / A(read_scalar(norm) + 1e-6);
  return factor >= 1 ? 1 : factor;
}

FASTOPS_DEVICE bool is_skipped(const GradientScaling& s) { return s.found_inf && *s.found_inf != 0; }

template <typename A>
FASTOPS_DEVICE A gradient_factor(const GradientScaling& s) {
  const A factor = s.grad_scale ? A(1) / *s.grad_scale : 1;
  return s.grad_norm ? factor * clipping_factor<A>(s.grad_norm, s.max_grad_norm) : factor;
}

}  // namespace fastops
