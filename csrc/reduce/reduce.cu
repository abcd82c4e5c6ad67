// out[outer, col] = sum over rows of in[outer, row, col], in one or two stages.
#include "reduce/reduce.h"

#include "common/column_sum.cuh"

namespace fastops {

int64_t sum_slices(const Gpu& gpu, const SumParams& p) {
  const int64_t blocks = p.outer * ceil_div(p.cols * size_of(p.in.dtype), 64);
  return larger(smaller(8 * gpu.multiprocessors / blocks, p.rows / 512), 1);
}

void sum(const Gpu& gpu, const SumParams& p) {
  with_float_type(p.in.dtype, [&]<typename T>(T) {
    launch_column_sum<T>(gpu, {p.in, p.slices > 1 ? p.partial : p.out, p.outer, p.rows, p.cols, p.slices});
    if (p.slices > 1) launch_column_sum<Accumulator<T>>(gpu, {p.partial, p.out, p.outer, p.slices, p.cols});
  });
}

}  // namespace fastops
