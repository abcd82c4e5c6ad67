// What the cross-entropy kernels share.
#pragma once

#include "common/row.cuh"
#include "common/soft_cap.cuh"

namespace fastops {

// Vocabularies are long and often odd, so rows of logits are always staged.
constexpr RowBudget kLogitsBudget{.elements_per_thread = 0, .max_threads = kMaxTeamThreads, .usual_threads = 128};

// logsumexp as largest + log(total). The two stay apart: their sum loses its fraction under a large common offset.
template <typename A>
struct LogSumExp {
  A largest, total;
};

// In one pass, with a running maximum. `floor` is no larger than the row's maximum.
template <typename Row, typename Term, typename A = typename Row::Scalar>
FASTOPS_DEVICE LogSumExp<A> log_sum_exp(Row& row, Term&& term, A floor = -kInfinity<A>) {
  A largest = floor, total = 0;
  const auto rebase = [&](A new_largest) {
    total *= fast_exp(largest - finite_or_zero(new_largest));
    largest = new_largest;
  };
  row.each([&](Slot s) {
    const auto z = term(s).first(s.count, -kInfinity<A>);
    rebase(fmax(largest, z.max()));
    total += fast_exp(z - finite_or_zero(largest)).sum();
  });
  rebase(row.template reduce<Max>(largest));
  return {largest, row.template reduce<Sum>(total)};
}

template <typename Row>
FASTOPS_DEVICE typename Row::Values class_weights(Buffer weight, Slot s) {
  return weight ? Row::read(weight, s) : Row::Values::filled(1);
}

}  // namespace fastops
