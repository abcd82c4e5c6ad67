// outputs = epilogue(A * B), for a batch of matrices.
#pragma once

#include <utility>

#include "common/gpu.h"
#include "gemm/epilogue.h"

namespace fastops::gemm {

// A as [m, k], or B as [n, k]. On tensor cores one of the two strides is 1, and the rest are 16-byte multiples.
struct Operand {
  const void* data = nullptr;
  int64_t outer_stride, k_stride;
  int64_t batch_strides[2];  // 0 to broadcast
  bool transposed;           // m or n is contiguous, rather than k
};

// A second pair of operands that extends k, as LoRA's does. It lies as the first pair, and starts on a new stage.
struct Extension {
  int64_t first_k, k;  // of the two pairs
  Operand a, b, b_up;
};

struct Problem {
  DType dtype;
  int64_t m, n, k;
  int64_t batch[2] = {1, 1};
  Operand a, b;
  Operand b_up;  // For a gated chain. On tensor cores, it and b have k contiguous, and the same stride.
  Epilogue epilogue;
  Buffer row_sums;                       // Optional: the sums of a transposed A over k, which are a bias gradient.
  const Extension* extension = nullptr;  // Only the host reads it, for Hopper's half types. k then spans both pairs.

  constexpr int64_t matrices() const { return batch[0] * batch[1]; }
};

// All that a plan may depend on, and so the key by which plans are cached.
struct ProblemShape {
  int64_t m, n, k, matrices;
  DType dtype, output_dtype;
  ChainTraits chain;
  bool has_transposed_operand, has_row_sums, is_extended;
  bool has_dense_aligned_rows;  // in the epilogue's inputs and outputs
  bool is_plain;                // The epilogue only stores, or leaves its addition to the stores.

  ProblemShape(const Problem& p)
      : m(p.m),
        n(p.n),
        k(p.k),
        matrices(p.matrices()),
        dtype(p.dtype),
        output_dtype(p.epilogue.dtype),
        chain(p.epilogue.chain),
        has_transposed_operand(p.a.transposed || p.b.transposed),
        has_row_sums(p.row_sums),
        is_extended(p.extension),
        has_dense_aligned_rows(p.epilogue.stride == p.n && p.epilogue.has_aligned_rows()),
        is_plain(p.epilogue.has<Chain<>>() || p.epilogue.accumulates) {}

  auto operator<=>(const ProblemShape&) const = default;
};

struct Plan {
  TileName tile;
  int splits = 1;  // of k
  int cluster = 1;
  // The kernel leaves raw accumulators in a workspace, and a second one adds the splits and runs the epilogue. That
  // also serves, with one split, a tile that cannot run the epilogue's chain.
  bool is_split_k = false;
  int multiprocessors = 0;  // that it may take, if not all
};

inline Path path_for(const Gpu& gpu, const Problem& p, bool allow_tf32) {
  const Path best = best_path(gpu);
  if (p.k == 0 || p.dtype == DType::f64 || (p.dtype == DType::f32 && !allow_tf32)) return Path::simt;
  const bool fits_tma = larger(larger(p.m, p.n), p.k) < 1 << 29;
  return fits_tma ? best : smaller(best, Path::sm80);
}

Plan make_plan(const Gpu& gpu, const ProblemShape& p, Path path);

// For two products that do not depend on each other: one after the other, or if that is quicker, side by side on a part
// of the GPU each. The second then needs fewer splits, and an operand that they share is read from memory once.
std::pair<Plan, Plan> make_plans(const Gpu& gpu, const ProblemShape& first, Path first_path, const ProblemShape& second,
                                 Path second_path);

// In elements of the accumulator type.
int64_t workspace_size(const ProblemShape& p, const Plan& plan);

// A problem that is ready to run.
struct Task {
  const Problem& p;
  Plan plan;
  void* workspace;
};

void run(const Gpu& gpu, const Task& task);

// For two products of which neither reads or writes what the other writes.
void run_both(const Gpu& gpu, const Task& first, const Task& second);

}  // namespace fastops::gemm
