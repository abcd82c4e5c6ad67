// What an epilogue step is. Each file in steps/ has one: a struct of its arguments, which a binding fills in, and an
// overload of apply(), which every kernel runs.
#pragma once

#include "common/integer.h"
#include "common/runtime/compiler.h"
#include "gemm/tiles.h"

#if FASTOPS_DEVICE_CODE
#include "common/memory.cuh"
#endif

namespace fastops::gemm {

// The defaults. A step declares again those in which it differs.
struct Step {
  // The tensors of the result's shape that it reads, and that it writes beside the result.
  static constexpr int kInputs = 0, kExtraOutputs = 0;
  // It needs the product with a second weight too.
  static constexpr bool kIsGated = false;
  // It is short enough to compile into every tile, also for float32 results and for rows that are not aligned.
  static constexpr bool kIsBasic = false;
  // On tensor cores it needs whole rows of the accumulators, and apply_to_strip() runs in place of apply().
  static constexpr bool kTakesStrips = false;

  // A tile that lacks a step, or does not fit its arguments, leaves it to split-K's second kernel.
  static constexpr bool is_compiled_for(TileName tile) { return tile_shape(tile).has_all_steps; }
  constexpr bool fits(TileName, DType /* of the operands */) const { return true; }
};

// Steps that run one after another.
template <typename... Steps>
struct Chain : Steps... {
  static constexpr int kInputs = (0 + ... + Steps::kInputs), kOutputs = (1 + ... + Steps::kExtraOutputs);
  static constexpr bool kIsGated = (Steps::kIsGated || ...), kIsBasic = (Steps::kIsBasic && ...);

  static constexpr bool is_compiled_for([[maybe_unused]] TileName tile) {
    return kIsBasic || (Steps::is_compiled_for(tile) && ...);
  }
  constexpr bool fits([[maybe_unused]] TileName tile, [[maybe_unused]] DType dtype) const {
    return is_compiled_for(tile) && (Steps::fits(tile, dtype) && ...);
  }
};

constexpr int kMostInputs = 2, kMostOutputs = 3;

#if FASTOPS_DEVICE_CODE

// What apply() works on: N of a thread's values, which will be rounded to Result.
template <typename Result, typename A, int N>
struct Fragment {
  using Out = Result;
  using Values = Vec<A, N>;
  static constexpr int kSize = N;

  Values& z;         // the result so far
  const Values& up;  // in a gated chain, the product with the second weight
  // Into arrays outside this struct. Inside it, a moving index would keep them all out of registers.
  const Values* inputs;
  Values* extra_outputs;

  // The steps of a chain take the epilogue's inputs, and its outputs after the first, in order.
  FASTOPS_DEVICE const Values& next_input() { return *inputs++; }
  FASTOPS_DEVICE Values& next_output() { return *extra_outputs++; }
  FASTOPS_DEVICE Values& last_output() { return extra_outputs[-1]; }
};

// Calls visit(step). A step overloads this to turn an argument into a type, so that no loop has to branch on it.
template <typename AnyStep, typename Visit>
FASTOPS_DEVICE void specialize(const AnyStep& step, Visit&& visit) {
  visit(step);
}

#endif

}  // namespace fastops::gemm
