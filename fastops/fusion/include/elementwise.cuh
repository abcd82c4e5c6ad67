// What generated kernels share. The including file first defines kOperands, kNumbers, kRank, kWidth and kThreads.
//
// A thread takes kWidth neighbours along the innermost dimension. Sizes, strides and alignment are read at run time, so
// one kernel serves every layout. Bound by memory: each operand moves once.
#pragma once

#include <halves.cuh>

#define INLINE __device__ __forceinline__

using uint8 = unsigned char;
using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint64 = unsigned long long;

template <typename To, typename From>
INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// As in torch, NaN wins, and has no sign.
template <typename T>
INLINE T maximum(T a, T b) {
  return a != a || a > b ? a : b;
}
template <typename T>
INLINE T minimum(T a, T b) {
  return a != a || a < b ? a : b;
}
template <typename T>
INLINE T sign(T x) {
  return T((x > T(0)) - (x < T(0)));
}
template <typename T>
INLINE T magnitude(T x) {
  return x < T(0) ? T(-x) : x;
}
INLINE float magnitude(float x) { return fabs(x); }
INLINE double magnitude(double x) { return fabs(x); }
template <typename T>
INLINE T sigmoid(T x) {
  return T(1) / (T(1) + exp(-x));
}

// sin(x) = +-sin(x - k * pi), by one minimax polynomial, within 2 ulp. CUDA's has that bound too, but chooses between
// two polynomials, and takes twice the instructions.
__device__ __noinline__ float sine_of_large(float x) { return sin(x); }
INLINE double sine(double x) { return sin(x); }
INLINE float sine(float x) {
  if (!(fabs(x) < 1e5f)) return sine_of_large(x);
  constexpr float kShift = 0x1.8p23f;  // leaves k in the lowest bits
  const float shifted = fma(x, 0.318309873f, kShift), k = shifted - kShift;
  const float rest = fma(k, -1.07806059e-14f, fma(k, -1.50995788e-07f, fma(k, -3.14159250f, x)));
  const float r = bit_cast<float>(bit_cast<unsigned>(rest) ^ bit_cast<unsigned>(shifted) << 31), square = r * r;
  const float tail =
      fma(fma(fma(2.60458205e-06f, square, -0.000198090886f), square, 0.00833305996f), square, -0.166666597f);
  return fma(tail, fma(square, r, 0.f), r);  // Adding zero keeps the sign of sin(-0).
}

// Elements as they lie in memory. They stay in whole words until they are used, so that no load waits for another.
template <typename T>
struct alignas(kWidth * sizeof(T) < 16 ? kWidth * sizeof(T) : 16) Vector {
  static constexpr int kBytes = sizeof(T);
  unsigned words[kWidth * kBytes / 4] = {};

  INLINE T operator[](int lane) const {
    const int word = lane * kBytes / 4, shift = lane * kBytes % 4 * 8;
    if constexpr (kBytes == 8) return bit_cast<T>(uint64(words[word + 1]) << 32 | words[word]);
    if constexpr (kBytes == 4) return bit_cast<T>(words[word]);
    if constexpr (kBytes == 2) return bit_cast<T>(int16(words[word] >> shift));
    if constexpr (kBytes == 1) return T(uint8(words[word] >> shift));
  }

  // Once for each lane.
  INLINE void set(int lane, T value) {
    const int word = lane * kBytes / 4, shift = lane * kBytes % 4 * 8;
    if constexpr (kBytes == 8) words[word] = bit_cast<uint64>(value), words[word + 1] = bit_cast<uint64>(value) >> 32;
    if constexpr (kBytes == 4) words[word] = bit_cast<unsigned>(value);
    if constexpr (kBytes == 2) words[word] |= unsigned(bit_cast<unsigned short>(value)) << shift;
    if constexpr (kBytes == 1) words[word] |= unsigned(uint8(value)) << shift;
  }
};

// plan.py packs this. Every field has 8 bytes, and strides count bytes.
struct Arguments {
  char* data[kOperands];
  union {
    int64 integer;
    double real;
  } numbers[kNumbers];
  int64 threads, rank, row_length;
  int64 lane_strides[kOperands];
  // A thread walks along one dimension, `step` places at a time.
  struct {
    int64 dim, extent, step, step_in_row, strides[kOperands];
  } walk;
  struct {
    int64 threads, strides[kOperands];
  } dims[kRank];  // innermost first; a place in dims[0] is a vector
};

// Where this thread is in each operand.
class Cursor {
 public:
  INLINE explicit Cursor(const Arguments& arguments) : args(arguments) {
    uint64 rest = uint64(blockIdx.x) * kThreads + threadIdx.x;
    exists = rest < uint64(args.threads);
#pragma unroll
    for (int i = 0; i < kOperands; ++i) offsets[i] = 0;
#pragma unroll 1
    for (int dim = 0; dim < int(args.rank); ++dim) {
      const uint64 outer = dim + 1 == int(args.rank) ? 0 : rest / uint64(args.dims[dim].threads);
      const int64 place = rest - outer * args.dims[dim].threads;
      if (dim == 0) left_in_row = args.row_length - place * kWidth;
      if (dim == int(args.walk.dim)) left_to_walk = args.walk.extent - place;
#pragma unroll
      for (int i = 0; i < kOperands; ++i) offsets[i] += place * args.dims[dim].strides[i];
      rest = outer;
    }
  }

  bool exists;

  INLINE bool has(int lane) const { return lane < int(minimum<int64>(left_in_row, kWidth)); }

  // Lanes beyond the row are zero.
  template <typename T>
  INLINE Vector<T> load(int operand) const {
    const char* first = args.data[operand] + offsets[operand];
    if (is_whole<T>(operand)) return *reinterpret_cast<const Vector<T>*>(first);
    Vector<T> vector;
#pragma unroll
    for (int lane = 0; lane < kWidth; ++lane) {
      if (has(lane)) vector.set(lane, *reinterpret_cast<const T*>(first + lane * args.lane_strides[operand]));
    }
    return vector;
  }

  template <typename T, typename Register>
  INLINE void store(int operand, const Register (&values)[kWidth]) const {
    char* first = args.data[operand] + offsets[operand];
    if (is_whole<T>(operand)) {
      Vector<T> vector;
#pragma unroll
      for (int lane = 0; lane < kWidth; ++lane) vector.set(lane, T(values[lane]));
      *reinterpret_cast<Vector<T>*>(first) = vector;
      return;
    }
#pragma unroll
    for (int lane = 0; lane < kWidth; ++lane) {
      if (has(lane)) *reinterpret_cast<T*>(first + lane * args.lane_strides[operand]) = T(values[lane]);
    }
  }

  template <typename T, typename Register>
  INLINE void store_sum(int operand, const Register (&values)[kWidth]) const {
    Register sum = values[0];
#pragma unroll
    for (int lane = 1; lane < kWidth; ++lane) sum += values[lane];
    *reinterpret_cast<T*>(args.data[operand] + offsets[operand]) = T(sum);
  }

  // Takes a step, unless the walk is over.
  INLINE bool advance() {
    if (left_to_walk <= args.walk.step) return false;
    left_to_walk -= args.walk.step;
    left_in_row -= args.walk.step_in_row;
#pragma unroll
    for (int i = 0; i < kOperands; ++i) offsets[i] += args.walk.strides[i];
    return true;
  }

  // Adds up one operand over the whole walk, with several loads in flight.
  template <typename T>
  INLINE void add_along_walk(int operand, T (&sums)[kWidth]) {
    constexpr int kBatch = 8;
    for (bool more = true; more;) {
      Vector<T> batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (more) batch[i] = load<T>(operand), more = advance();
      }
#pragma unroll
      for (int i = 0; i < kBatch * kWidth; ++i) sums[i % kWidth] += batch[i / kWidth][i % kWidth];
    }
  }

 private:
  template <typename T>
  INLINE bool is_whole(int operand) const {
    const uint64 address = reinterpret_cast<uint64>(args.data[operand] + offsets[operand]);
    return args.lane_strides[operand] == sizeof(T) && has(kWidth - 1) && address % alignof(Vector<T>) == 0;
  }

  const Arguments& args;
  int64 offsets[kOperands];
  int64 left_in_row = 0, left_to_walk = 0;
};
