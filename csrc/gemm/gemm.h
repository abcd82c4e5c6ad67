// outputs = epilogue(A * B + bias), for a batch of matrices.
#pragma once

#include <utility>

#include "common/activation.h"
#include "common/dtype.h"
#include "common/gpu.h"
#include "common/integer.h"

namespace fastops::gemm {

// A as [m, k], or B as [n, k]. On tensor cores one of the two strides is 1, and the rest are 16-byte multiples.
struct Operand {
  const void* data = nullptr;
  int64_t outer_stride, k_stride;
  int64_t batch_strides[2];  // 0 to broadcast
  bool transposed;           // m or n is contiguous, rather than k
};

// With z = A * B + bias:
enum class Fusion {
  none,        // out0 = z
  residual,    // out0 = z + in0
  activate,    // out0 = f(z), out1 = f'(z)
  gate,        // out0 = f(z) u, out1 = f'(z) u, out2 = f(z), where u = A * B_up
  chain,       // out0 = z in0: the chain rule, with the slope that `activate` kept
  chain_gate,  // out0 = z in0, out1 = z in1: likewise for `gate`
};

// Inputs and outputs are row-major [batch, m, n], with one dtype and one row stride.
struct Epilogue {
  Fusion fusion = Fusion::none;
  Activation activation = Activation::relu;
  Buffer bias;
  const void* inputs[2] = {};
  void* outputs[3] = {};  // Those after the first may be null, all together.
  DType dtype;            // the operands', or their accumulator's
  int64_t stride;

  // Whether every row of every input and output starts on a multiple of 16 bytes.
  bool has_aligned_rows() const {
    uintptr_t bits = stride * size_of(dtype);
    for (const void* input : inputs) bits |= reinterpret_cast<uintptr_t>(input);
    for (const void* output : outputs) bits |= reinterpret_cast<uintptr_t>(output);
    return bits % 16 == 0;
  }
};

struct Problem {
  DType dtype;
  int64_t m, n, k;
  int64_t batch[2] = {1, 1};
  Operand a, b;
  Operand b_up;  // For Fusion::gate. On tensor cores, it and b have k contiguous, and the same stride.
  Epilogue epilogue;
  Buffer row_sums;  // Optional: the sums of a transposed A over k, which are a bias gradient.

  constexpr int64_t matrices() const { return batch[0] * batch[1]; }
};

enum class TileName { simt, skinny, sm80, wide, ping_pong, square, medium, thin };

struct Plan {
  TileName tile;
  int splits = 1;  // of k
  int cluster = 1;
  // The kernel leaves raw accumulators in a workspace, and a second one adds the splits and runs the epilogue.
  bool deferred = false;
  // The product neither reads nor writes what the kernel before it writes, and that kernel is one of ours. On Hopper it
  // then takes each multiprocessor as soon as that is free.
  bool is_independent = false;
  int multiprocessors = 0;  // that it may take, if not all
};

inline Path path_for(const Gpu& gpu, const Problem& p, bool allow_tf32) {
  const Path best = best_path(gpu);
  if (p.k == 0 || p.dtype == DType::f64 || (p.dtype == DType::f32 && !allow_tf32)) return Path::simt;
  const bool fits_tma = p.dtype != DType::f32 && larger(larger(p.m, p.n), p.k) < 1 << 29;
  return fits_tma ? best : smaller(best, Path::sm80);
}

Plan make_plan(const Gpu& gpu, const Problem& p, Path path);

// For two products that do not depend on each other: one after the other, or if that is quicker, side by side on a part
// of the GPU each. The second then needs fewer splits, and an operand that they share is read from memory once.
std::pair<Plan, Plan> make_plans(const Gpu& gpu, const Problem& first, Path first_path, const Problem& second,
                                 Path second_path);

// In elements of the accumulator type.
int64_t workspace_size(const Problem& p, const Plan& plan);

// A product takes both steps, in this order. The second adds up what the first leaves in the workspace, if anything.
void multiply(const Gpu& gpu, const Problem& p, const Plan& plan, void* workspace);
void finish(const Gpu& gpu, const Problem& p, const Plan& plan, void* workspace);

}  // namespace fastops::gemm
