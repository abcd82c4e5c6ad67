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

template <typename T, int kLanes>
__global__ void __launch_bounds__(kPoolThreads)
    max_pool_kernel(PoolGrid<kLanes> grid, Buffer x, Buffer y, Winners winners) {
  using A = Accumulator<T>;
  using Values = Lanes<T, kLanes>;
  if (grid.thread() >= grid.threads) return;
  const Pixel at = grid.pixel();
  const Range rows = grid.down.inputs_of(at.row), cols = grid.across.inputs_of(at.col);
  const bool in_plane = WinnerLanes<kLanes>::are_in_plane(winners);
  const Numbering numbering(grid, in_plane, at.row, at.col);

  // A dilated window may hold nothing but padding. Its winner then names no input.
  const bool is_empty = rows.size() <= 0 || cols.size() <= 0;
  auto places = Vec<int, kLanes>::filled(!is_empty ? numbering.of(rows.begin, cols.begin) : in_plane ? -1 : 0);
  auto largest = Vec<A, kLanes>::filled(-kInfinity<A>);
  each_pixel<3>(
      rows, cols, [&](int row, int col) { return Values::at(x, grid.source.offset(at, row, col)); },
      [&](int row, int col, const Values& fetched) {
        const auto values = fetched.unpack();
        FASTOPS_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          if (values[i] > largest[i] || values[i] != values[i])
            largest[i] = values[i], places[i] = numbering.of(row, col);
        }
      });
  Values::at(y, grid.thread() * kLanes) = Values::of(largest);
  WinnerLanes<kLanes>::write(winners, grid.thread() * kLanes, places);
}

template <typename T, int kLanes>
__global__ void __launch_bounds__(kPoolThreads)
    max_pool_backward_kernel(PoolGrid<kLanes> grid, Buffer grad_y, Buffer grad_x, Winners winners) {
  using Values = Lanes<T, kLanes>;
  struct Window {
    Values grad;
    WinnerLanes<kLanes> places;
  };
  if (grid.thread() >= grid.threads) return;
  const Pixel at = grid.pixel();
  auto total = Vec<Accumulator<T>, kLanes>::filled(0);
  each_pixel<2>(
      grid.down.outputs_of(at.row), grid.across.outputs_of(at.col),
      [&](int row, int col) {
        const int64_t offset = grid.source.offset(at, row, col);
        return Window{Values::at(grad_y, offset), WinnerLanes<kLanes>::read(winners, offset)};
      },
      [&](int row, int col, const Window& window) {
        const int place = Numbering(grid, WinnerLanes<kLanes>::are_in_plane(winners), row, col).of(at.row, at.col);
        const auto grad = window.grad.unpack();
        FASTOPS_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          if (window.places[i] == place) total[i] += grad[i];
        }
      });
  Values::at(grad_x, grid.thread() * kLanes) = Values::of(total);
}

void max_pool(const Gpu& gpu, const PoolShape& shape, Buffer x, Buffer y, Winners winners) {
  with_pool_grid(shape, Writes::outputs, x, !winners.in_plane, [&]<typename T, int kLanes>(T, PoolGrid<kLanes> grid) {
    launch(max_pool_kernel<T, kLanes>, gpu, grid.launch_shape(), grid, x, y, winners);
  });
}

void max_pool_backward(const Gpu& gpu, const PoolShape& shape, Buffer grad_y, Buffer grad_x, Winners winners) {
  const bool allows_vectors = !winners.in_plane && reinterpret_cast<uintptr_t>(winners.in_window) % 8 == 0;
  with_pool_grid(shape, Writes::inputs, grad_y, allows_vectors, [&]<typename T, int kLanes>(T, PoolGrid<kLanes> grid) {
    launch(max_pool_backward_kernel<T, kLanes>, gpu, grid.launch_shape(), grid, grad_y, grad_x, winners);
  });
}

}  // namespace fastops
