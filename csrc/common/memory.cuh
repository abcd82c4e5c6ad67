// Vector access to global memory. Alignment and ragged ends are settled here, once for every kernel.
#pragma once

#include "common/vec.cuh"

namespace fastops {

// Elements in one 16-byte access to the widest of the given types.
template <typename T, typename U = T>
constexpr int kVectorWidth = 16 / larger(sizeof(T), sizeof(U));

// N elements as they lie in memory. Half types stay paired in 32-bit words until unpack(), so that a load need not be
// waited for where it is issued, and takes half the registers.
template <typename T, int N>
struct alignas(smaller(16, N * sizeof(T))) Packed {
  using Word = std::conditional_t<is_half<T>, uint32_t, T>;
  Word words[N * sizeof(T) / sizeof(Word)];

  FASTOPS_DEVICE T get(int i) const {
    if constexpr (is_half<T>) {
      return T{static_cast<uint16_t>(words[i / 2] >> (i % 2 * 16))};
    } else {
      return words[i];
    }
  }

  // Only for a place that still holds zero.
  FASTOPS_DEVICE void put(int i, T value) {
    if constexpr (is_half<T>) {
      words[i / 2] |= uint32_t{value.bits} << (i % 2 * 16);
    } else {
      words[i] = value;
    }
  }

  FASTOPS_DEVICE Vec<Accumulator<T>, N> unpack() const {
    return Vec<Accumulator<T>, N>::from([&](int i) {
      if constexpr (std::is_same_v<T, bf16>) {
        return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
      } else {
        return widen(get(i));
      }
    });
  }
};

template <typename T, typename A, int N>
FASTOPS_DEVICE Packed<T, N> pack(const Vec<A, N>& values) {
  Packed<T, N> packed;
  if constexpr (is_half<T>) {
    FASTOPS_UNROLL
    for (int i = 0; i < N; i += 2) packed.words[i / 2] = ptx::narrow_pair<T>(values[i], values[i + 1]);
  } else {
    FASTOPS_UNROLL
    for (int i = 0; i < N; ++i) packed.words[i] = static_cast<T>(values[i]);
  }
  return packed;
}

template <int N, typename T>
FASTOPS_DEVICE bool is_aligned_for(const T* address) {
  return reinterpret_cast<uintptr_t>(address) % alignof(Packed<T, N>) == 0;
}

// nvcc takes the copy of a struct apart, uint4 included, and in a loop often fails to join the words again. A load
// needs only to be told its alignment.
template <typename Value>
FASTOPS_DEVICE Value load_whole(const Value* address) {
  return *static_cast<const Value*>(__builtin_assume_aligned(address, alignof(Value)));
}

// A store stays whole only as one integer, and only if that is made by arithmetic.
template <typename Value>
FASTOPS_DEVICE void store_whole(Value* address, const Value& value) {
  if constexpr (sizeof(Value) == 16 && alignof(Value) == 16) {
    const auto words = __builtin_bit_cast(Vec<uint32_t, 4>, value);
    unsigned __int128 whole = 0;
    each_index<4>([&](int i) { whole |= static_cast<unsigned __int128>(words[i]) << 32 * i; });
    *reinterpret_cast<unsigned __int128*>(address) = whole;
  } else {
    *address = value;
  }
}

template <int N, typename T>
FASTOPS_DEVICE Packed<T, N> load_aligned(const T* address) {
  return load_whole(reinterpret_cast<const Packed<T, N>*>(address));
}

template <typename T, int N>
FASTOPS_DEVICE void store_aligned(T* address, const Packed<T, N>& packed) {
  store_whole(reinterpret_cast<Packed<T, N>*>(address), packed);
}

// Reads min(count, N) elements, `stride` apart, and zeros for the rest: in one access where that is legal.
template <int N, typename T>
FASTOPS_DEVICE Packed<T, N> load_packed(const T* address, int count, int64_t stride = 1) {
  if (count >= N && stride == 1 && is_aligned_for<N>(address)) return load_aligned<N>(address);
  Packed<T, N> packed{};
  FASTOPS_UNROLL
  for (int i = 0; i < N; ++i) {
    if (i < count) packed.put(i, address[i * stride]);
  }
  return packed;
}

template <typename T, int N>
FASTOPS_DEVICE void store_packed(T* address, const Packed<T, N>& packed, int count, int64_t stride = 1) {
  if (count >= N && stride == 1 && is_aligned_for<N>(address)) return store_aligned(address, packed);
  FASTOPS_UNROLL
  for (int i = 0; i < N; ++i) {
    if (i < count) address[i * stride] = packed.get(i);
  }
}

template <int N, typename T>
FASTOPS_DEVICE Vec<Accumulator<T>, N> load(const T* address, int count, int64_t stride = 1) {
  return load_packed<N>(address, count, stride).unpack();
}

template <typename T, typename A, int N>
FASTOPS_DEVICE void store(T* address, const Vec<A, N>& values, int count, int64_t stride = 1) {
  store_packed(address, pack<T>(values), count, stride);
}

// Calls visit(pointer) with the buffer's run-time type, among those that accumulate in A. The branch is uniform, and
// spares an instantiation for each dtype of a side operand or an output.
template <typename A, typename Visit>
FASTOPS_DEVICE auto with_pointer(Buffer buffer, Visit&& visit) {
  if constexpr (std::is_same_v<A, double>) {
    return visit(buffer.as<double>());
  } else {
    if (buffer.dtype == DType::f32) return visit(buffer.as<float>());
    return buffer.dtype == DType::bf16 ? visit(buffer.as<bf16>()) : visit(buffer.as<f16>());
  }
}

template <typename A>
FASTOPS_DEVICE A read(Buffer buffer, int64_t index) {
  return with_pointer<A>(buffer, [&](const auto* data) { return widen(data[index]); });
}

template <typename A>
FASTOPS_DEVICE void write(Buffer buffer, int64_t index, A value) {
  with_pointer<A>(buffer, [&]<typename T>(T* data) { data[index] = narrow<T>(value); });
}

}  // namespace fastops
