// y = the largest x in each window; the first of equals wins, and NaN beats everything, as in torch.
// grad_x = the sum of grad_y over the windows that x won.
//
// Mapped as in window.cuh. Bound by memory: each tensor moves once, and the winners take a byte each.
#include "pool/window.cuh"

namespace fastops {

// Numbers the places of one window, as Winners does.
struct Numbering {
  int pitch, origin;

  template <typename Grid>
  FASTOPS_DEVICE Numbering(const Grid& grid, bool in_plane, int window_row, int window_col)
      : pitch(in_plane ? grid.across.in : grid.across.span()),
        origin(in_plane ? 0 : grid.down.start_of(window_row) * pitch + grid.across.start_of(window_col)) {}

  FASTOPS_DEVICE int of(int row, int col) const { return row * pitch + col - origin; }
};

// The winners of a thread's channels. Only a thread with one channel ever meets positions in the plane.
template <int kLanes>
struct WinnerLanes {
  using Bytes =
      std::conditional_t<kLanes == 8, uint64_t,
                         std::conditional_t<kLanes == 4, uint32_t, std::conditional_t<kLanes == 2, uint16_t, uint8_t>>>;
  std::conditional_t<kLanes == 1, int, Bytes> stored;

  static FASTOPS_DEVICE bool are_in_plane(Winners winners) { return kLanes == 1 && winners.in_plane; }

  static FASTOPS_DEVICE WinnerLanes read(Winners winners, int64_t offset) {
    if constexpr (kLanes == 1) {
      if (winners.in_plane) return {int(winners.in_plane[offset])};
    }
    return {*reinterpret_cast<const Bytes*>(winners.in_window + offset)};
  }

  static FASTOPS_DEVICE void write(Winners winners, int64_t offset, const Vec<int, kLanes>& places) {
    if (are_in_plane(winners)) winners.in_plane[offset] = places[0];
    if (!winners.in_window) return;
    Bytes bytes = 0;
    FASTOPS_UNROLL
    for (int i = 0; i < kLanes; ++i) bytes |= Bytes(places[i]) << 8 * i;
    *reinterpret_cast<Bytes*>(winners.in_window + offset) = bytes;
  }

  FASTOPS_DEVICE int operator[](int i) const { return kLanes == 1 ? int(stored) : int(stored >> 8 * i & 0xff); }
};

template <typename T, int kLanes, bool kIsBeforeNorm>
__global__ void __launch_bounds__(kPoolThreads)
    max_pool_kernel(PoolGrid<kLanes> grid, Buffer x, Buffer y, Winners winners, Buffer weight) {
  using A = Accumulator<T>;
  using Values = Lanes<T, kLanes>;
  if (grid.thread() >= grid.threads) return;
  const Pixel at = grid.pixel();
  const Range rows = grid.down.inputs_of(at.row), cols = grid.across.inputs_of(at.col);
  const bool in_plane = WinnerLanes<kLanes>::are_in_plane(winners);
  const Numbering numbering(grid, in_plane, at.row, at.col);
  auto signs = Vec<A, kLanes>::filled(1);
  if constexpr (kIsBeforeNorm)
    signs = Lanes<A, kLanes>::at(weight, at.channel).unpack().map([](A w) {
      return w > 0 ? A(1) : w < 0 ? A(-1) : A(0);
    });

  // A dilated window may hold nothing but padding. Its winner then names no input.
  const bool is_empty = rows.size() <= 0 || cols.size() <= 0;
  auto places = Vec<int, kLanes>::filled(!is_empty ? numbering.of(rows.begin, cols.begin) : in_plane ? -1 : 0);
  auto largest = Vec<A, kLanes>::filled(-kInfinity<A>);
  each_pixel<3>(
      rows, cols, [&](int row, int col) { return Values::at(x, grid.source.offset(at, row, col)); },
      [&](int row, int col, const Values& fetched) {
        const auto values = kIsBeforeNorm ? fetched.unpack() * signs : fetched.unpack();
        FASTOPS_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          if (values[i] > largest[i] || values[i] != values[i])
            largest[i] = values[i], places[i] = numbering.of(row, col);
        }
      });
  if constexpr (kIsBeforeNorm) {  // Under a weight of zero all are equal, and the first has won.
    const auto first = Values::at(x, grid.source.offset(at, rows.begin, cols.begin)).unpack();
    each_index<kLanes>([&](int i) { largest[i] = signs[i] == 0 ? first[i] : largest[i] * signs[i]; });
  }
  Values::at(y, grid.thread() * kLanes) = Values::of(largest);
  WinnerLanes<kLanes>::write(winners, grid.thread() * kLanes, places);
}

// grad_x loses (x - terms[0]) * terms[1] + terms[2].
template <typename A>
__global__ void __launch_bounds__(kPoolThreads)
    statistics_terms_kernel(NormStatistics norm, int64_t channels, int64_t per_channel) {
  const int64_t channel = int64_t{blockIdx.x} * kPoolThreads + threadIdx.x;
  if (channel >= channels) return;
  const A rstd = rsqrt(read<A>(norm.variance, channel) + A(norm.eps));
  const A share = (norm.weight ? read<A>(norm.weight, channel) : 1) * rstd / per_channel;
  A* terms = norm.terms.as<A>() + channel;
  terms[0] = read<A>(norm.mean, channel);
  terms[channels] = read<A>(norm.grad_weight, channel) * rstd * share;
  terms[2 * channels] = read<A>(norm.grad_bias, channel) * share;
}

constexpr int kBackwardImages = 2;

template <typename T, int kLanes>
__global__ void __launch_bounds__(kPoolThreads)
    max_pool_backward_kernel(PoolGrid<kLanes, kBackwardImages> grid, Buffer grad_y, Buffer grad_x, Winners winners,
                             Buffer x, Buffer terms) {
  using A = Accumulator<T>;
  using Values = Lanes<T, kLanes>;
  struct Windows {
    Values grads[kBackwardImages];
    WinnerLanes<kLanes> places[kBackwardImages];
  };
  if (grid.thread() >= grid.threads) return;
  const Pixel at = grid.pixel();
  const int images = smaller(grid.images - at.image, kBackwardImages);
  const auto each_image = [&](auto&& visit) FASTOPS_INLINE {
    each_index<kBackwardImages>([&](int image) FASTOPS_INLINE {
      if (image < images) visit(image);
    });
  };
  const auto own = [&](Buffer tensor, int image) -> Values& {
    return Values::at(tensor, grid.result.offset(at, at.row, at.col) + image * grid.result.image_size());
  };

  Values inputs[kBackwardImages] = {};
  if (x) each_image([&](int image) { inputs[image] = own(x, image); });
  Vec<A, kLanes> totals[kBackwardImages] = {};
  each_pixel<2>(
      grid.down.outputs_of(at.row), grid.across.outputs_of(at.col),
      [&](int row, int col) {
        Windows windows{};
        each_image([&](int image) {
          const int64_t offset = grid.source.offset(at, row, col) + image * grid.source.image_size();
          windows.grads[image] = Values::at(grad_y, offset);
          windows.places[image] = WinnerLanes<kLanes>::read(winners, offset);
        });
        return windows;
      },
      [&](int row, int col, const Windows& windows) {
        const int place = Numbering(grid, WinnerLanes<kLanes>::are_in_plane(winners), row, col).of(at.row, at.col);
        each_image([&](int image) {
          const auto grad = windows.grads[image].unpack();
          each_index<kLanes>([&](int i) {
            if (windows.places[image][i] == place) totals[image][i] += grad[i];
          });
        });
      });
  if (x) {
    const auto term = [&](int row) {
      return Lanes<A, kLanes>::at(terms, row * grid.result.channels + at.channel).unpack();
    };
    const auto mean = term(0), per_deviation = term(1), offset = term(2);
    each_image([&](int image) { totals[image] -= (inputs[image].unpack() - mean) * per_deviation + offset; });
  }
  each_image([&](int image) { own(grad_x, image) = Values::of(totals[image]); });
}

void max_pool(const Gpu& gpu, const PoolShape& shape, Buffer x, Buffer y, Winners winners, Buffer weight) {
  const bool allows_vectors = !winners.in_plane && reinterpret_cast<uintptr_t>(weight.data) % 16 == 0;
  with_pool_grid(shape, Writes::outputs, x, allows_vectors, [&]<typename T, int kLanes>(T, PoolGrid<kLanes> grid) {
    launch(weight ? max_pool_kernel<T, kLanes, true> : max_pool_kernel<T, kLanes, false>, gpu, grid.launch_shape(),
           grid, x, y, winners, weight);
  });
}

void max_pool_backward(const Gpu& gpu, const PoolShape& shape, Buffer grad_y, Buffer grad_x, Winners winners,
                       const NormStatistics& norm) {
  if (norm.x) {
    launch(norm.x.dtype == DType::f64 ? statistics_terms_kernel<double> : statistics_terms_kernel<float>, gpu,
           {.blocks = ceil_div(shape.channels, kPoolThreads), .threads = kPoolThreads}, norm, shape.channels,
           shape.images * shape.down.in * shape.across.in);
  }
  const bool allows_vectors = !winners.in_plane && reinterpret_cast<uintptr_t>(winners.in_window) % 8 == 0 &&
                              reinterpret_cast<uintptr_t>(norm.x.data) % 16 == 0;
  const auto run = [&]<typename T, int kLanes>(T, PoolGrid<kLanes, kBackwardImages> grid) {
    launch(max_pool_backward_kernel<T, kLanes>, gpu, grid.launch_shape(), grid, grad_y, grad_x, winners, norm.x,
           norm.terms);
  };
  with_pool_grid<kBackwardImages>(shape, Writes::inputs, grad_y, allows_vectors, run);
}

}  // namespace fastops
