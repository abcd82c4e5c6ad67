// The index tensors that sort_by_expert makes are trusted, as are those of the other families' own forward passes.
#include <cmath>
#include <limits>

#include "moe/product.h"

namespace fastops::moe {
namespace {

Tensor grouped_gemm(Tensor a, Tensor b, Tensor ends, MaybeTensor tokens, MaybeTensor bias, ScalarType dtype,
                    bool clears_ungrouped, bool allow_tf32) {
  Call call("grouped_gemm", a);
  GroupedProduct product(call, Grouping::rows, a, b, ends, tokens, allow_tf32);
  product.set_bias(bias);
  Tensor out = product.new_output(dtype_of(dtype));
  if (clears_ungrouped && out.numel() > 0)
    clear_ungrouped_rows(call.gpu(), product.grouped.groups, rows_of(call, out), dtype_of(dtype));
  product.run();
  return out;
}

Tensor grouped_wgrad(Tensor a, Tensor b, Tensor ends, MaybeTensor tokens, bool transposes, ScalarType dtype,
                     bool allow_tf32) {
  Call call("grouped_wgrad", a);
  GroupedProduct product(call, Grouping::depth, a, b, ends, tokens, allow_tf32);
  product.grouped.transposes_output = transposes;
  Tensor out = product.new_output(dtype_of(dtype));
  product.run();
  return out;
}

Gate gate_of(const Call& call, GatePass pass, const std::string& layout, const std::string& activation, double alpha,
             std::optional<double> limit, double up_offset, bool is_flat_at_limit = false) {
  call.require(layout == "halves" || layout == "interleaved" || layout == "none", "a gate's layout");
  const auto constants = [&]<typename A>(A) -> GateConstants<A> {
    const A bound = limit.value_or(std::numeric_limits<double>::infinity());
    return {A(alpha), A(1 / alpha), bound, A(up_offset),
            limit && is_flat_at_limit ? std::nextafter(bound, A(-1)) : bound};
  };
  return {.pass = pass,
          .layout = layout == "halves" ? GateLayout::halves
                    : layout == "none" ? GateLayout::none
                                       : GateLayout::interleaved,
          .activation = activation_named(activation),
          .is_plain = alpha == 1 && !limit && up_offset == 0,
          .in_float = constants(float{}),
          .in_double = constants(double{})};
}

std::tuple<Tensor, MaybeTensor> expert_gate_forward(Tensor x, Tensor b, MaybeTensor bias, Tensor ends, Tensor tokens,
                                                    std::string layout, std::string activation, double alpha,
                                                    std::optional<double> limit, double up_offset, bool keeps,
                                                    bool allow_tf32) {
  Call call("expert_gate_forward", x);
  GroupedProduct product(call, Grouping::rows, x, b, ends, tokens, allow_tf32);
  const gemm::Problem& p = product.p;
  Gate gate = gate_of(call, GatePass::forward, layout, activation, alpha, limit, up_offset);
  call.require(p.n % 2 == 0 && gate.layout != GateLayout::none, "a gate, and an up value for each of its own");
  product.set_bias(bias);
  gate.width = p.n / 2;
  const Tensor hidden = padded_empty(call, {p.m, gate.width}, p.dtype);
  gate.hidden = rows_of(call, hidden);
  MaybeTensor preactivations = keeps ? MaybeTensor(product.new_output(p.dtype)) : std::nullopt;
  gate.preactivations = rows_of(call, preactivations);
  const bool is_fused = product.fuse(gate);
  if (!is_fused && !keeps) gate.preactivations = rows_of(call, call.keep_alive(product.new_output(p.dtype)));
  product.run();
  if (!is_fused) run_gate(call.gpu(), gate, product.grouped.groups, {}, p.dtype);
  return {hidden, preactivations};
}

// The gradients of the preactivations, the weighted hidden values, and the gradients of the routing weights.
std::tuple<MaybeTensor, MaybeTensor, MaybeTensor> expert_gate_backward(
    Tensor grad, Tensor b, MaybeTensor bias, Tensor preactivations, Tensor ids, Tensor weights, Tensor ends,
    Tensor row_of_slot, Tensor slot_of_row, Tensor tokens, std::string layout, std::string activation, double alpha,
    std::optional<double> limit, double up_offset, bool is_flat_at_limit, bool wants_preactivations, bool wants_hidden,
    bool wants_weights, bool allow_tf32) {
  Call call("expert_gate_backward", grad);
  GroupedProduct product(call, Grouping::rows, grad, b, ends, tokens, allow_tf32);
  const gemm::Problem& p = product.p;
  const Groups& groups = product.grouped.groups;
  const DType accumulator = accumulator_of(p.dtype);
  Gate gate = gate_of(call, GatePass::backward, layout, activation, alpha, limit, up_offset, is_flat_at_limit);
  const Matrix saved = aligned_matrix(call, preactivations);
  call.require(saved.rows() == p.m && saved.cols() == (gate.layout == GateLayout::none ? 1 : 2) * p.n &&
                   saved.buffer.dtype == p.dtype && weights.dim() == 2 && weights.size(0) == grad.size(0),
               "preactivations and weights that fit the product");
  const auto maybe = [&](bool wanted, int64_t cols) {
    return wanted ? MaybeTensor(padded_empty(call, {p.m, cols}, p.dtype)) : std::nullopt;
  };
  const MaybeTensor grad_preactivations = maybe(wants_preactivations, saved.cols()), hidden = maybe(wants_hidden, p.n);
  gate.width = p.n, gate.preactivations = rows_of(saved);
  gate.weights = call.workspace(p.m, accumulator);
  sort_weights(call.gpu(), call.side_operand(weights, p.m, accumulator), ints_of(call, slot_of_row, p.m), p.m,
               gate.weights);
  gate.hidden = rows_of(call, hidden), gate.grad_preactivations = rows_of(call, grad_preactivations);

  const bool is_fused = product.fuse(gate);
  const int64_t dots = is_fused ? ceil_div(p.n, columns_per_dot(product.plan().tile)) : 1;
  if (wants_weights) gate.dots = product.grouped.gate.dots = {call.workspace(p.m * dots, accumulator).data, dots};
  const Rows grad_by_token{const_cast<void*>(p.a.data), p.a.outer_stride};
  const Rows grad_hidden = is_fused ? Rows{} : rows_of(call, call.keep_alive(product.new_output(p.dtype)));
  // Without a gate they go to somebody else's code, which reads every row.
  if (gate.layout == GateLayout::none && gate.grad_preactivations)
    clear_ungrouped_rows(call.gpu(), groups, gate.grad_preactivations, p.dtype);
  product.run();
  if (!is_fused) run_gate(call.gpu(), gate, groups, grad_hidden, p.dtype);

  const MaybeTensor grad_weights = call.maybe_empty(wants_weights, weights.sizes(), dtype_of(weights));
  if (wants_weights) {
    weight_gradient(call.gpu(), {.dots = gate.dots,
                                 .grad = grad_by_token,
                                 .row_of_slot = ints_of(call, row_of_slot, p.m),
                                 .ids = call.indices(ids, p.m),
                                 .bias = call.side_operand(bias, groups.count * p.k, accumulator),
                                 .out = call.buffer(grad_weights),
                                 .slots = p.m,
                                 .k = weights.size(1),
                                 .dots_per_row = dots,
                                 .width = p.k,
                                 .dtype = p.dtype});
  }
  return {grad_preactivations, hidden, grad_weights};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> sort_slots(Tensor ids, Tensor weights, int64_t experts) {
  Call call("sort_by_expert", ids);
  const int64_t slots = ids.numel();
  call.require(ids.dim() == 2 && dtype_of(weights) <= DType::f64, "[tokens, k] ids, and floating-point weights");
  call.require(slots <= kLongestSide && experts >= 0 && experts < kLongestSide, "at most 2^30 slots and experts");
  const Tensor ends = call.empty({experts}, DType::i32), rows = call.empty(ids.sizes(), DType::i32);
  const Tensor slot_of_row = call.empty({slots}, DType::i32), tokens = call.empty({slots}, DType::i32);
  SortParams p{.ids = call.indices(ids, slots),
               .weights = call.contiguous(weights, slots),
               .slots = int(slots),
               .k = int(ids.size(1)),
               .experts = int(experts),
               .ends = call.buffer(ends).as<int>(),
               .row_of_slot = call.buffer(rows).as<int>(),
               .slot_of_row = call.buffer(slot_of_row).as<int>(),
               .token_of_row = call.buffer(tokens).as<int>()};
  p.counts = call.workspace(sort_workspace_size(p), DType::i32).as<int>();
  sort_by_expert(call.gpu(), p);
  return {ends, rows, slot_of_row, tokens};
}

Tensor combine_experts(Tensor rows, Tensor row_of_slot, MaybeTensor weights) {
  Call call("combine_experts", rows);
  Matrix matrix = aligned_matrix(call, rows);
  const DType dtype = dtype_of(rows);
  call.require(row_of_slot.dim() == 2, "[tokens, k] rows");
  Tensor out = call.empty({row_of_slot.size(0), matrix.cols()}, dtype);
  combine(call.gpu(), {.rows = rows_of(matrix),
                       .row_of_slot = ints_of(call, row_of_slot, matrix.rows()),
                       .weights = call.side_operand(weights, matrix.rows(), accumulator_of(dtype)),
                       .out = call.buffer(out),
                       .tokens = row_of_slot.size(0),
                       .k = row_of_slot.size(1),
                       .width = matrix.cols()});
  return out;
}

Tensor group_sums(Tensor x, Tensor ends, MaybeTensor tokens, MaybeTensor slots, MaybeTensor weights, ScalarType dtype) {
  Call call("group_sums", x);
  const Matrix matrix = aligned_matrix(call, x);
  const int64_t rows = tokens ? tokens->numel() : matrix.rows();
  const DType accumulator = accumulator_of(dtype_of(x));
  call.require(bool(tokens) == bool(slots) && bool(tokens) == bool(weights), "tokens, slots and weights, or none");
  Tensor out = *call.maybe_output(dtype, {ends.numel(), matrix.cols()}, accumulator);
  sum_groups(call.gpu(), {.x = rows_of(matrix),
                          .groups = groups_of(call, ends, rows),
                          .tokens = ints_of(call, tokens, rows),
                          .slots = ints_of(call, slots, rows),
                          .weights = call.side_operand(weights, rows, accumulator),
                          .out = call.buffer(out),
                          .width = matrix.cols(),
                          .dtype = dtype_of(x)});
  return out;
}

TopKParams top_k_params(Call& call, const Tensor& scores, int64_t k, bool normalizes) {
  call.require(scores.dim() == 2 && dtype_of(scores) <= DType::f64 && k > 0 && k <= scores.size(1) &&
                   scores.size(1) <= kLongestSide,
               "[tokens, experts] scores, and from one to all of the experts");
  return {.scores = call.contiguous(scores, scores.numel()),
          .tokens = scores.size(0),
          .experts = int(scores.size(1)),
          .k = int(k),
          .normalizes = normalizes};
}

std::tuple<Tensor, Tensor, Tensor> top_k_experts(Tensor scores, int64_t k, bool normalizes, double mark) {
  Call call("top_k_experts", scores);
  TopKParams p = top_k_params(call, scores, k, normalizes);
  const Tensor weights = call.empty({p.tokens, k}, p.scores.dtype), ids = call.empty({p.tokens, k}, DType::i64);
  const Tensor chosen = call.empty(scores.sizes(), p.scores.dtype);
  p.weights = call.buffer(weights), p.ids = call.buffer(ids).as<int64_t>(), p.dense = call.buffer(chosen);
  p.mark = mark;
  top_k_forward(call.gpu(), p);
  return {weights, ids, chosen};
}

Tensor top_k_experts_backward(Tensor grad, Tensor scores, Tensor ids, bool normalizes) {
  Call call("top_k_experts_backward", grad);
  TopKParams p = top_k_params(call, scores, call.as_rows(ids).second, normalizes);
  Tensor grad_scores = call.empty(scores.sizes(), p.scores.dtype);
  p.weights = call.contiguous(grad, p.tokens * p.k, p.scores.dtype), p.dense = call.buffer(grad_scores);
  p.ids = call.contiguous(ids, p.tokens * p.k, DType::i64).as<int64_t>();
  top_k_backward(call.gpu(), p);
  return grad_scores;
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("grouped_gemm", TORCH_BOX(&grouped_gemm));
  library.impl("grouped_wgrad", TORCH_BOX(&grouped_wgrad));
  library.impl("expert_gate_forward", TORCH_BOX(&expert_gate_forward));
  library.impl("expert_gate_backward", TORCH_BOX(&expert_gate_backward));
  library.impl("sort_by_expert", TORCH_BOX(&sort_slots));
  library.impl("combine_experts", TORCH_BOX(&combine_experts));
  library.impl("group_sums", TORCH_BOX(&group_sums));
  library.impl("top_k_experts", TORCH_BOX(&top_k_experts));
  library.impl("top_k_experts_backward", TORCH_BOX(&top_k_experts_backward));
}

}  // namespace fastops::moe
