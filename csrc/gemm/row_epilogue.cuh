// The epilogue of the kernels whose threads hold a few adjacent columns of a row: simt, skinny and split-K's second.
#pragma once

#include "gemm/gemm.h"

namespace fastops::gemm {

// A fragment that knows its place, and can ask for the rest of its row.
template <typename A, int N, typename Products>
struct RowFragment : Fragment<A, A, N> {
  const Bias& bias;
  const Products& products;
  int64_t row, col;

  // With its bias, and before any step.
  FASTOPS_DEVICE A product_at(int64_t other_col) const {
    Vec<A, 1> value{products(false, other_col, 1)[0]};
    add_bias(bias, false, value, other_col, 1);
    return value[0];
  }
};

// Finishes N columns from `col` on, of which the first exists. products(up, col, count) gives a Vec<A, N> of the row's
// product with the first weight or the second.
template <typename A, int N, typename Chain, typename Products>
FASTOPS_DEVICE void finish_row(const Problem& p, const Chain& chain, int64_t row, int64_t col,
                               const Products& products) {
  const Epilogue& e = p.epilogue;
  const int count = smaller(p.n - col, N);
  const int64_t offset = row * e.stride + col;

  Vec<A, N> up = {}, inputs[kMostInputs] = {}, outputs[kMostOutputs] = {};
  RowFragment<A, N, Products> f{{outputs[0], up, inputs, outputs + 1}, e.bias, products, row, col};
  f.z = products(false, col, count);
  add_bias(e.bias, false, f.z, col, count);
  if constexpr (Chain::kIsGated) {
    up = products(true, col, count);
    add_bias(e.bias, true, up, col, count);
  }
  with_pointer<A>({nullptr, e.dtype}, [&]<typename Out>(Out*) FASTOPS_INLINE {
    FASTOPS_UNROLL
    for (int i = 0; i < Chain::kInputs; ++i) {
      const Out* input = static_cast<const Out*>(e.inputs[i]) + offset;
      if constexpr (N == 1) {
        inputs[i][0] = widen(*input);
      } else {
        inputs[i] = load<N>(input, count);
      }
    }
  });
  with_steps(chain, [&](const auto&... steps) FASTOPS_INLINE { (apply(steps, f), ...); });
  with_pointer<A>({nullptr, e.dtype}, [&]<typename Out>(Out*) FASTOPS_INLINE {
    FASTOPS_UNROLL
    for (int i = 0; i < Chain::kOutputs; ++i) {
      if (i > 0 && !e.outputs[i]) continue;
      Out* output = static_cast<Out*>(e.outputs[i]) + offset;
      if constexpr (N == 1) {
        *output = narrow<Out>(outputs[i][0]);
      } else {
        store(output, outputs[i], count);
      }
    }
  });
}

}  // namespace fastops::gemm
