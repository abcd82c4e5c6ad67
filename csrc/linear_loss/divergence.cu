// A block owns one token. One pass finds both normalisers, a second the sums, and a third writes the gradient.
//
// Bound by memory: two or three reads of both rows.
#include "linear_loss/divergence.h"

#include "common/reduce.cuh"
#include "common/runtime/launch.cuh"
#include "common/soft_cap.cuh"
#include "common/upstream.cuh"

namespace fastops::linear_loss {

constexpr int kDivergenceThreads = 512;

// One token's row of one head.
template <typename A>
struct Distribution {
  static constexpr int kWidth = kVectorWidth<A>;
  using Values = Vec<A, kWidth>;

  const A* logits;
  A scale;
  SoftCap<A> cap;
  // These stay apart: their sum loses its fraction under a large common offset.
  A largest = std::numeric_limits<A>::lowest(), total = 0, log_total = 0;

  FASTOPS_DEVICE Distribution(const Logits& head, int64_t token)
      : logits(head.rows.values.as<A>() + token * head.rows.stride), scale(head.scale), cap(head.softcap) {}

  FASTOPS_DEVICE Values z(int col, int count) const {
    return cap(load<kWidth>(logits + col, count) * scale).first(count, -kInfinity<A>);
  }

  FASTOPS_DEVICE void rebase(A reference) {
    total *= fast_exp(largest - reference);
    largest = reference;
  }

  FASTOPS_DEVICE void add(const Values& z) {
    rebase(fmax(largest, z.max()));
    total += (z - largest).map([](A distance) { return fast_exp(distance); }).sum();
  }

  FASTOPS_DEVICE void finish() {
    rebase(reduce_thread_row<Max>(largest));
    log_total = log(reduce_thread_row<Sum>(total));
  }

  FASTOPS_DEVICE A log_prob(A z) const { return z - largest - log_total; }
};

// A class's share of each sum. The divergence is that of both `of_` fields, and the gradient follows from the first.
template <typename A>
struct Shares {
  A p, q, of_student, of_teacher, entropy;

  // A class without probability adds nothing, even if its logarithm is -inf.
  static FASTOPS_DEVICE A times(A probability, A value) { return probability == 0 ? 0 : probability * value; }

  FASTOPS_DEVICE Shares(A log_p, A log_q, A beta) : p(fast_exp(log_p)), q(fast_exp(log_q)), entropy(-times(p, log_p)) {
    const A gap = log_p - log_q;
    if (beta == 0 || beta == 1) {
      of_student = beta == 1 ? times(p, gap) : 0, of_teacher = beta == 0 ? times(q, -gap) : 0;
      return;
    }
    // log(m) less the larger logarithm, which keeps its relative accuracy as the two distributions meet.
    const A mixed = log1p((gap > 0 ? beta : 1 - beta) * expm1(-fabs(gap)));
    of_student = (1 - beta) * times(p, fmin(gap, A(0)) - mixed);
    of_teacher = beta * times(q, fmin(-gap, A(0)) - mixed);
  }
};

template <typename A>
__global__ void __launch_bounds__(kDivergenceThreads) divergence_kernel(const __grid_constant__ DivergenceParams p) {
  constexpr int kWidth = Distribution<A>::kWidth;
  using Values = Vec<A, kWidth>;
  const int64_t token = blockIdx.x;
  const int classes = p.classes;
  const A beta = p.beta;
  Distribution<A> student(p.student, token), teacher(p.teacher, token);
  const auto each = [&](auto&& visit) FASTOPS_INLINE {
#pragma unroll 2
    for (int col = threadIdx.x * kWidth; col < classes; col += blockDim.x * kWidth)
      visit(col, student.z(col, classes - col), teacher.z(col, classes - col));
  };
  const auto shares = [&](A z, A teacher_z) {
    return Shares<A>(student.log_prob(z), teacher.log_prob(teacher_z), beta);
  };

  each([&](int, const Values& z, const Values& teacher_z) { student.add(z), teacher.add(teacher_z); });
  student.finish(), teacher.finish();

  A of_student = 0, of_teacher = 0, entropy = 0;
  if (p.results || beta > 0) {
    each([&](int, const Values& z, const Values& teacher_z) {
      FASTOPS_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        const Shares<A> of = shares(z[i], teacher_z[i]);
        of_student += of.of_student, of_teacher += of.of_teacher, entropy += of.entropy;
      }
    });
    of_student = reduce_thread_row<Sum>(of_student);
    const Vec<A, 2> results{of_student + reduce_thread_row<Sum>(of_teacher), reduce_thread_row<Sum>(entropy)};
    if (p.results && threadIdx.x == 0) store(p.results.as<A>() + 2 * token, results, 2);
  }
  if (!p.grad_logits.values) return;

  const A factor = upstream_at<A>(p.upstream, token) * student.scale;
  each([&](int col, const Values& z, const Values& teacher_z) {
    const Values grad = Values::from([&](int i) {
      const Shares<A> of = shares(z[i], teacher_z[i]);
      return (beta == 0 ? of.p - of.q : of.of_student - of.p * of_student) * student.cap.derivative(z[i]) * factor;
    });
    with_pointer<A>(p.grad_logits.values,
                    [&](auto* out) { store(out + token * p.grad_logits.stride + col, grad, classes - col); });
  });
}

void divergence(const Gpu& gpu, const DivergenceParams& p) {
  if (p.classes > 1 << 30) throw std::length_error("fastops: the divergence has over 2^30 classes");
  const int threads = smaller(round_up(p.classes / 16 + 1, kWarpSize), kDivergenceThreads);
  launch(p.student.rows.values.dtype == DType::f64 ? divergence_kernel<double> : divergence_kernel<float>, gpu,
         {.blocks = p.tokens, .threads = threads}, p);
}

}  // namespace fastops::linear_loss
