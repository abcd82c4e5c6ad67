// How every pass of batch norm and group norm covers its tensor.
//
// A thread keeps the same channels from start to end, so their coefficients and sums stay in its registers. With
// channels last it owns one 16-byte vector of them, and otherwise one channel. threadIdx.x runs across the channels.
// The vectors that share channels are dealt out in turn to threadIdx.y and to the blocks.
#pragma once

#include <cstring>
#include <initializer_list>

#include "batch_norm/batch_norm.h"
#include "common/activation.cuh"
#include "common/memory.cuh"
#include "common/reduce.cuh"
#include "common/runtime/launch.cuh"

namespace fastops {

constexpr int kWalkThreads = 256, kResidentBlocks = 2;

// With its channels last a tensor has pixels, and otherwise planes. The tuned cases are in whole aligned vectors, and
// have one known activation.
enum class Order { planes, pixels, whole_planes, whole_pixels };

// A pass that starts where the previous kernel ended finds its first rows in L2.
enum class From { start, end };

struct WalkGrid {
  int64_t samples;
  int64_t tiles;   // blocks across the channels
  int64_t slices;  // blocks along them
  int64_t length;  // vectors along them
  int threads, thread_rows;
  int run = 0;  // If set, a block takes this many adjacent turns, and no more.

  WalkGrid(const Gpu& gpu, const ChannelShape& shape, DType dtype) : samples(shape.samples) {
    const bool planar = shape.inner > 1;
    const int width = 16 / size_of(dtype);
    const int64_t owners = planar ? shape.channels : ceil_div(shape.channels, width);
    tiles = planar ? owners : ceil_div(owners, kWarpSize);
    threads = ceil_div(owners, tiles);
    length = shape.outer * ceil_div(shape.inner, width);
    thread_rows = next_power_of_two(smaller(length, kWalkThreads / next_power_of_two(threads)));
    // Among many short planes, a block's set-up and its sum would outweigh a thread's few loads.
    if (planar && samples * tiles >= 8 * gpu.multiprocessors)
      thread_rows = smaller(thread_rows, next_power_of_two(larger(length / 8, kWarpSize)));
    // Planes come in any number, so several waves of blocks even them out.
    const int resident = kResidentBlocks * kWalkThreads / round_up(threads * thread_rows, kWarpSize);
    const int64_t blocks = int64_t{gpu.multiprocessors} * resident * (planar ? 4 : 1);
    slices = larger(smaller(blocks / larger(samples * tiles, 1), length / (4 * thread_rows)), 1);
  }

  // For a pass that sums nothing. Blocks that come and go keep to a narrow front in memory, which is a seventh faster.
  WalkGrid in_short_blocks(int sources) const {
    constexpr int kLoadsPerThread = 16;
    WalkGrid grid = *this;
    grid.run = kLoadsPerThread / sources;
    grid.slices = ceil_div(length, grid.run * thread_rows);
    return grid;
  }

  LaunchShape launch_shape() const {
    return {.blocks = samples * tiles * slices, .threads = threads, .thread_rows = thread_rows, .starts_early = true};
  }
};

// Where a vector starts, and how many of its elements exist.
struct Place {
  int64_t offset;
  int count;
};

// A float32 tensor beside half types comes as two sources, each with half of every vector. Their sum is the vector.
template <int kHalf>
struct WideHalf {
  Buffer buffer;
};

template <typename T, Order kOrder, typename Function = Relu>
class Walk {
 public:
  using Element = T;
  using TunedActivation = Function;
  using A = Accumulator<T>;
  static constexpr bool kPlanar = kOrder == Order::planes || kOrder == Order::whole_planes;
  static constexpr bool kTuned = kOrder == Order::whole_planes || kOrder == Order::whole_pixels;
  static constexpr int kWidth = kVectorWidth<T>, kChannels = kPlanar ? 1 : kWidth;
  using Values = Vec<A, kWidth>;
  using PerChannel = Vec<A, kChannels>;

  FASTOPS_DEVICE Walk(const ChannelShape& shape, const WalkGrid& grid)
      : shape_(shape),
        grid_(grid),
        part_(blockIdx.x / uint32_t(grid.tiles)),
        sample_(shape.samples == 1 ? 0 : part_ / uint32_t(grid.slices)),
        channel_((int64_t{blockIdx.x - part_ * uint32_t(grid.tiles)} * blockDim.x + threadIdx.x) * kChannels),
        origin_((sample_ * shape.outer * shape.channels + channel_) * shape.inner),
        owned_(smaller(shape.channels - channel_, kChannels)) {
    ptx::await_previous_kernel();
  }

  // Calls body(place, the vector of each source) for each of this thread's places. An absent source gives zeros,
  // and Signs give zeros and ones.
  template <From kFrom, typename Body, typename... Sources>
  FASTOPS_DEVICE void sweep(Body&& body, const Sources&... sources) const {
    constexpr int kSources = sizeof...(Sources), kBatch = (kTuned ? 8 : 4) / kSources;
    const int64_t first = (part_ - sample_ * grid_.slices) * blockDim.y * larger(grid_.run, 1) + threadIdx.y;
    const int64_t step = (grid_.run ? 1 : grid_.slices) * blockDim.y;
    const int turns =
        grid_.run ? int(smaller(grid_.length - first, grid_.run * step) + blockDim.y - 1) >> (__ffs(blockDim.y) - 1)
                  : ceil_div(grid_.length - first, step);
    const int64_t pitch = kPlanar ? 1 : shape_.channels, advance = (kFrom == From::start ? step : -step) * pitch;
    int64_t cursor = (kFrom == From::start ? first : grid_.length - 1 - first) * pitch;
    for (int left = owned_ > 0 ? turns : 0; left > 0; left -= kBatch) {
      Place places[kBatch];
      Packed<T, kWidth> loaded[kBatch][kSources];
      FASTOPS_UNROLL
      for (int i = 0; i < kBatch; ++i, cursor += advance) {
        places[i] = locate(cursor);
        if (i >= left) places[i].count = 0;
        int s = 0;
        ((loaded[i][s++] = fetch(sources, places[i])), ...);
      }
      FASTOPS_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (i < left)
          call_unpacked(body, places[i], loaded[i], std::make_integer_sequence<int, kSources>{}, sources...);
      }
    }
  }

  FASTOPS_DEVICE void put(Buffer out, Place place, const Values& values) const {
    if constexpr (kTuned) {
      store_aligned(out.as<T>() + place.offset, pack<T>(values));
    } else {
      store(out.as<T>() + place.offset, values, place.count);
    }
  }

  static FASTOPS_DEVICE void put_wide(Buffer out, Place place, const Values& values) {
    constexpr int kPart = kVectorWidth<A>;
    each_index<kWidth / kPart>([&](int part) FASTOPS_INLINE {
      A* address = out.as<A>() + place.offset + part * kPart;
      const auto packed = pack<A>(Vec<A, kPart>::from([&](int i) { return values[part * kPart + i]; }));
      kTuned ? store_aligned(address, packed) : store_packed(address, packed, place.count - part * kPart);
    });
  }

  static FASTOPS_DEVICE void put(Signs signs, Place place, const Values& values) {
    const Values rounded = pack<T>(values).unpack();
    uint32_t bits = 0;
    each_index<kWidth>([&](int i) { bits |= !(rounded[i] <= 0) << i; });
    signs.bytes[uint64_t(place.offset) / kWidth] = bits;
  }

  // The kCount numbers that of_channel(channel, place of its statistics) gives, for this thread's channels, lined up
  // with a vector. Blocks are short, so their threads share this work, and all must call it.
  template <int kCount, typename OfChannel>
  FASTOPS_DEVICE Vec<Values, kCount> coefficients(OfChannel&& of_channel) const {
    __shared__ __align__(16) A table[kCount][kWarpSize * kChannels];
    const int mine = threadIdx.x * kChannels, first_thread = threadIdx.y * blockDim.x + threadIdx.x;
    for (int place = first_thread; place < blockDim.x * kChannels; place += blockDim.x * blockDim.y) {
      const int64_t channel = smaller(channel_ - mine + place, shape_.channels - 1);
      const Vec<A, kCount> numbers = of_channel(channel, sample_ * shape_.channels + channel);
      each_index<kCount>([&](int row) { table[row][place] = numbers[row]; });
    }
    __syncthreads();
    return Vec<Values, kCount>::from([&](int row) {
      return kPlanar ? Values::filled(table[row][mine]) : load_aligned<kWidth>(table[row] + mine).unpack();
    });
  }

  static FASTOPS_DEVICE PerChannel sum_by_channel(const Values& values, Place place) {
    if constexpr (kPlanar) {
      return {(kTuned ? values : values.first(place.count, 0)).sum()};
    } else {
      return values;
    }
  }

  // Adds up the block's results into its part of `parts`, which is [samples, slices, Part::kRows, channels]. The whole
  // block must call it.
  template <typename Part>
  FASTOPS_DEVICE void leave_part(Buffer parts, Part part) const {
    part = sum_thread_column<kWalkThreads>(part);
    if (threadIdx.y > 0) return;
    FASTOPS_UNROLL
    for (int row = 0; row < Part::kRows; ++row) {
      A* out = parts.as<A>() + (int64_t{part_} * Part::kRows + row) * shape_.channels + channel_;
      store(out, part.row(row), owned_);
    }
  }

 private:
  // No lambda, in which nvcc 12.6 would expand only the first of the sources.
  template <typename Body, int... kSource, typename... Sources>
  static FASTOPS_DEVICE void call_unpacked(Body& body, Place place, const Packed<T, kWidth>* loaded,
                                           std::integer_sequence<int, kSource...>, const Sources&... sources) {
    body(place, unpack(sources, loaded[kSource])...);
  }

  // The cursor counts the vectors of a channel's planes, or else it is the offset of a pixel.
  FASTOPS_DEVICE Place locate(int64_t cursor) const {
    if constexpr (kOrder == Order::whole_planes) {
      const uint32_t outer = shape_.outer == 1 ? 0 : uint32_t(cursor) / uint32_t(shape_.inner / kWidth);
      return {origin_ + outer * (shape_.channels - 1) * shape_.inner + cursor * kWidth, kWidth};
    } else if constexpr (kPlanar) {
      const uint64_t per_plane = ceil_div(uint64_t(shape_.inner), kWidth);
      const int64_t outer = shape_.outer == 1 ? 0 : larger(cursor, 0) / per_plane;
      const int64_t start = (cursor - outer * per_plane) * kWidth;
      return {origin_ + outer * shape_.channels * shape_.inner + start, int(smaller(shape_.inner - start, kWidth))};
    } else {
      return {origin_ + cursor, kTuned ? kWidth : owned_};
    }
  }

  static FASTOPS_DEVICE Packed<T, kWidth> fetch(Buffer source, Place place) {
    const T* address = source.as<T>() + place.offset;
    if constexpr (kTuned) {
      return source && place.count ? load_aligned<kWidth>(address) : Packed<T, kWidth>{};
    } else {
      return load_packed<kWidth>(address, source ? place.count : 0);
    }
  }

  static FASTOPS_DEVICE Packed<T, kWidth> fetch(Signs signs, Place place) {
    const uint32_t bits = place.count ? signs.bytes[uint64_t(place.offset) / kWidth] : 0;
    Packed<T, kWidth> fetched{};
    memcpy(&fetched, &bits, sizeof(bits));
    return fetched;
  }

  template <int kHalf>
  static FASTOPS_DEVICE Packed<T, kWidth> fetch(WideHalf<kHalf> source, Place place) {
    constexpr int kFirst = kHalf * kWidth / 2;
    const A* address = source.buffer.template as<A>() + place.offset + kFirst;
    Packed<A, kWidth / 2> half{};
    if (place.count)
      half = kTuned ? load_aligned<kWidth / 2>(address) : load_packed<kWidth / 2>(address, place.count - kFirst);
    Packed<T, kWidth> fetched;
    memcpy(&fetched, &half, sizeof(half));
    return fetched;
  }

  template <int kHalf>
  static FASTOPS_DEVICE Values unpack(WideHalf<kHalf>, const Packed<T, kWidth>& fetched) {
    // The compiler drops an addition of negative zero.
    return Values::from([&](int i) { return i / 4 == kHalf ? __uint_as_float(fetched.words[i % 4]) : -0.f; });
  }

  static FASTOPS_DEVICE Values unpack(Buffer, const Packed<T, kWidth>& fetched) { return fetched.unpack(); }

  static FASTOPS_DEVICE Values unpack(Signs, const Packed<T, kWidth>& fetched) {
    uint32_t bits;
    memcpy(&bits, &fetched, sizeof(bits));
    return Values::from([&](int i) { return bits >> i & 1 ? A(1) : A(0); });
  }

  const ChannelShape shape_;
  const WalkGrid grid_;
  const uint32_t part_, sample_;
  const int64_t channel_, origin_;
  const int owned_;
};

template <typename T, Order kOrder, typename Function = Relu>
constexpr Walk<T, kOrder, Function>* kWalk = nullptr;

// Calls visit(Walk*, grid) with the walk that suits these tensors, of which the first is present.
template <bool kActivates = true, typename Visit>
void with_walk(const Gpu& gpu, const ChannelShape& shape, std::optional<Activation> activation,
               std::initializer_list<Buffer> tensors, Visit&& visit) {
  const DType dtype = tensors.begin()->dtype;
  const WalkGrid grid(gpu, shape, dtype);
  const bool is_planar = shape.inner > 1;
  bool is_tuned = (is_planar ? shape.inner : shape.channels) * size_of(dtype) % 16 == 0;
  if (is_planar) is_tuned &= grid.length <= INT32_MAX;
  for (const Buffer& tensor : tensors) is_tuned &= reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0;
  with_float_type(dtype, [&]<typename T>(T) {
    const auto run = [&]<typename Planes, typename Pixels>(Planes* planes, Pixels* pixels) {
      is_planar ? visit(planes, grid) : visit(pixels, grid);
    };
    constexpr bool kIsDouble = std::is_same_v<T, double>;
    constexpr Order kPlanes = kIsDouble ? Order::planes : Order::whole_planes;
    const auto run_tuned = [&]<typename Function>(Function) {
      run(kWalk<T, kPlanes, Function>, kWalk<T, Order::whole_pixels, Function>);
    };
    if (is_tuned && activation.value_or(Activation::relu) == Activation::relu) return run_tuned(Relu{});
    if constexpr (kActivates && !kIsDouble) {
      if (is_tuned && activation == Activation::silu) return run_tuned(Silu{});
    }
    run(kWalk<T, Order::planes>, kWalk<T, Order::pixels>);
  });
}

}  // namespace fastops
