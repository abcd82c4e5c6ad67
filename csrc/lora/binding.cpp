// Packing. The gradients' bindings are in gradients.cpp.
#include "lora/regions.h"

namespace fastops::lora {
namespace {

std::tuple<Tensor, Tensor> lora_pack(Tensors a, Tensors b, std::vector<double> scales, Integers first_rows,
                                     Integers first_ranks, int64_t rows, int64_t rank, ScalarType dtype) {
  Call call("lora_pack", a.at(0));
  require_one_each(call, {a.size(), b.size(), scales.size(), first_rows.size(), first_ranks.size()});
  call.require(first_ranks[0] == 0, "a first adapter at rank 0");
  const int64_t width = all_of(call, a[0]).cols;
  const Tensor packed_a = call.empty({rank, width}, dtype_of(dtype)),
               packed_b = call.empty({rows, rank}, dtype_of(dtype));
  std::vector<Placement> placements;
  for (size_t i = 0; i < a.size(); ++i) {  // Each also writes the zeros up to the next.
    const int64_t first = first_ranks[i], span = (i + 1 < a.size() ? first_ranks[i + 1] : rank) - first;
    placements.push_back(placement(call, {packed_a, first, 0, span, width}, all_of(call, a[i]), 1));
    placements.push_back(
        placement(call, {packed_b, 0, first, rows, span}, all_of(call, b[i]), scales[i], first_rows[i]));
  }
  place(call.gpu(), placements);
  return {packed_a, packed_b};
}

}  // namespace

FASTOPS_KERNELS(library) { library.impl("lora_pack", TORCH_BOX(&lora_pack)); }

}  // namespace fastops::lora
