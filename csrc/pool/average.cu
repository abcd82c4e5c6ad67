// y = the sum of x over each window / its divisor;  grad_x = the sum of grad_y / divisor over the windows that hold x.
//
// Mapped as in window.cuh. Bound by memory: each tensor moves once.
#include "pool/window.cuh"

namespace fastops {

// The cells, of `to` equal ones, that overlap one of `from` equal cells of the same line.
FASTOPS_DEVICE Range overlapping(int64_t cell, int from, int to) {
  return {int(cell * to / from), int(ceil_div((cell + 1) * to, from))};
}

FASTOPS_DEVICE Range inputs_of(const Axis& axis, int output) {
  return axis.is_adaptive() ? overlapping(output, axis.out, axis.in) : axis.inputs_of(output);
}

FASTOPS_DEVICE Range outputs_of(const Axis& axis, int input) {
  return axis.is_adaptive() ? overlapping(input, axis.in, axis.out) : axis.outputs_of(input);
}

// What `ceil_mode` lets overhang the padding never counts.
FASTOPS_DEVICE int counted_size(const Axis& axis, int output, bool counts_padding) {
  if (!counts_padding) return inputs_of(axis, output).size();
  return smaller(axis.kernel, axis.in + axis.padding - axis.start_of(output));
}

template <typename A, typename Grid>
FASTOPS_DEVICE A divisor_of(const Grid& grid, AverageDivisor divisor, int row, int col) {
  if (divisor.fixed) return divisor.fixed;
  return A(counted_size(grid.down, row, divisor.counts_padding)) *
         counted_size(grid.across, col, divisor.counts_padding);
}

template <typename T, int kLanes>
__global__ void __launch_bounds__(kPoolThreads)
    average_pool_kernel(PoolGrid<kLanes> grid, Buffer x, Buffer y, AverageDivisor divisor) {
  using A = Accumulator<T>;
  using Values = Lanes<T, kLanes>;
  if (grid.thread() >= grid.threads) return;
  const Pixel at = grid.pixel();
  auto total = Vec<A, kLanes>::filled(0);
  each_pixel<4>(
      inputs_of(grid.down, at.row), inputs_of(grid.across, at.col),
      [&](int row, int col) { return Values::at(x, grid.source.offset(at, row, col)); },
      [&](int, int, const Values& values) { total += values.unpack(); });
  Values::at(y, grid.thread() * kLanes) = Values::of(total * (1 / divisor_of<A>(grid, divisor, at.row, at.col)));
}

template <typename T, int kLanes>
__global__ void __launch_bounds__(kPoolThreads)
    average_pool_backward_kernel(PoolGrid<kLanes> grid, Buffer grad_y, Buffer grad_x, AverageDivisor divisor) {
  using A = Accumulator<T>;
  using Values = Lanes<T, kLanes>;
  if (grid.thread() >= grid.threads) return;
  const Pixel at = grid.pixel();
  auto total = Vec<A, kLanes>::filled(0);
  each_pixel<2>(
      outputs_of(grid.down, at.row), outputs_of(grid.across, at.col),
      [&](int row, int col) { return Values::at(grad_y, grid.source.offset(at, row, col)); },
      [&](int row, int col, const Values& grad) {
        total += grad.unpack() * (1 / divisor_of<A>(grid, divisor, row, col));
      });
  Values::at(grad_x, grid.thread() * kLanes) = Values::of(total);
}

void average_pool(const Gpu& gpu, const PoolShape& shape, Buffer x, Buffer y, AverageDivisor divisor) {
  with_pool_grid(shape, Writes::outputs, x, true, [&]<typename T, int kLanes>(T, PoolGrid<kLanes> grid) {
    launch(average_pool_kernel<T, kLanes>, gpu, grid.launch_shape(), grid, x, y, divisor);
  });
}

void average_pool_backward(const Gpu& gpu, const PoolShape& shape, Buffer grad_y, Buffer grad_x,
                           AverageDivisor divisor) {
  with_pool_grid(shape, Writes::inputs, grad_y, true, [&]<typename T, int kLanes>(T, PoolGrid<kLanes> grid) {
    launch(average_pool_backward_kernel<T, kLanes>, gpu, grid.launch_shape(), grid, grad_y, grad_x, divisor);
  });
}

}  // namespace fastops
