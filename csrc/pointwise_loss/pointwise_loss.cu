// weight * distance(input, target): for each element, or summed; and its gradients.
//
// Threads stride over 16-byte vectors of the input. A sum never writes the elements' losses: see total.cuh.
// Bound by memory: each operand moves once.
#include "pointwise_loss/pointwise_loss.h"

#include "common/map.cuh"
#include "common/total.cuh"

namespace fastops {

constexpr int kThreads = 256;

enum Operand { kInput, kTarget, kWeight, kPositiveWeight, kUpstream, kOut, kGradTarget, kOperands };

struct Comparison {
  IndexSpace<kOperands> space;
  DType dtypes[kOperands];
  int64_t vectors;
  Distance distance;
  double beta, per_beta;

  FASTOPS_DEVICE Buffer operator[](Operand operand) const { return {space.data[operand], dtypes[operand]}; }
};

template <typename A, int N>
struct Compared {
  Vec<A, N> loss, by_input, by_target, weight;
};

// One vector of every operand.
template <typename T>
struct Place {
  using A = Accumulator<T>;
  static constexpr int kWidth = kVectorWidth<T>;
  using Values = Vec<A, kWidth>;
  const Comparison& p;
  MapPlace<kOperands> at;

  FASTOPS_DEVICE Place(const Comparison& p, int64_t vector) : p(p), at(locate_vector<kWidth>(p.space, vector)) {}

  FASTOPS_DEVICE Values read(Operand operand) const {
    if (!p[operand]) return Values::filled(1);
    return with_pointer<A>(p[operand], [&](const auto* data) {
      return load<kWidth>(data + at.offsets[operand], at.count, p.space.strides[operand][0]);
    });
  }

  FASTOPS_DEVICE void write(Operand operand, const Values& values) const {
    if (!p[operand]) return;
    with_pointer<A>(p[operand], [&](auto* data) {
      store(data + at.offsets[operand], values, at.count, p.space.strides[operand][0]);
    });
  }

  FASTOPS_DEVICE Compared<A, kWidth> compare() const {
    // Left packed, so that the target's load goes out before this one is waited for.
    const auto packed =
        load_packed<kWidth>(p[kInput].template as<T>() + at.offsets[kInput], at.count, p.space.strides[kInput][0]);
    const Values t = read(kTarget), weight = read(kWeight), x = packed.unpack(), error = x - t;
    if (p.distance == Distance::squared) return {error * error, error * 2, error * -2, weight};
    if (p.distance == Distance::smooth_l1) {
      const A beta = p.beta, per_beta = p.per_beta;
      const Values derivative = error.map([&](A e) { return fabs(e) < beta ? e * per_beta : A((e > 0) - (e < 0)); });
      const Values loss = error.map([&](A e) { return fabs(e) < beta ? e * e * per_beta / 2 : fabs(e) - beta / 2; });
      return {loss, derivative, derivative * -1, weight};
    }
    // loss = (1 - t) softplus(x) + positive_weight * t * softplus(-x), in which no term cancels another.
    const Values positive = read(kPositiveWeight);
    Compared<A, kWidth> result{.weight = weight};
    FASTOPS_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      const A e = fast_exp(-fabs(x[i])), tail = log1p(e), larger_odds = fast_reciprocal(1 + e);
      const A if_negative = fmax(x[i], A(0)) + tail, if_positive = fmax(-x[i], A(0)) + tail;
      const A yes = x[i] < 0 ? e * larger_odds : larger_odds, no = x[i] < 0 ? larger_odds : e * larger_odds;
      result.loss[i] = (1 - t[i]) * if_negative + positive[i] * t[i] * if_positive;
      result.by_input[i] = (1 - t[i]) * yes - positive[i] * t[i] * no;
      result.by_target[i] = positive[i] * if_positive - if_negative;
    }
    return result;
  }
};

// Writes the losses, or else each block's sums of the losses and of the weights.
template <typename T>
__global__ void __launch_bounds__(kThreads, 4)
    pointwise_forward_kernel(const __grid_constant__ Comparison p, LossSums* of_block) {
  LossSums sums{};
  const int64_t step = int64_t{gridDim.x} * kThreads;
  for (int64_t vector = int64_t{blockIdx.x} * kThreads + threadIdx.x; vector < p.vectors; vector += step) {
    const Place<T> place(p, vector);
    const auto compared = place.compare();
    const auto losses = compared.loss * compared.weight;
    place.write(kOut, losses);
    sums.losses += losses.first(place.at.count, 0).sum();
    if (p[kWeight]) sums.weights += compared.weight.sum();
  }
  if (of_block) leave_block_sums(of_block, sums);
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 1)
    pointwise_backward_kernel(const __grid_constant__ Comparison p, Buffer factor) {
  using A = Accumulator<T>;
  const int64_t vector = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (vector >= p.vectors) return;
  const Place<T> place(p, vector);
  const auto compared = place.compare();
  const auto scale = factor ? compared.weight * (read<A>(p[kUpstream], 0) * read<A>(factor, 0))
                            : compared.weight * place.read(kUpstream);
  place.write(kOut, compared.by_input * scale);
  place.write(kGradTarget, compared.by_target * scale);
}

static Comparison comparison(const PointwiseLoss& p, const Strided* upstream, const Strided* out,
                             const Strided* grad_target) {
  const Strided absent{{}, Shape(p.shape.size(), 0)};
  std::array<const Strided*, kOperands> operands{&p.input, &p.target, &p.weight,  &p.positive_weight,
                                                 upstream, out,       grad_target};
  for (const Strided*& operand : operands) operand = operand && operand->buffer ? operand : &absent;
  Comparison result{.space = {p.shape, operands}, .distance = p.distance, .beta = p.beta, .per_beta = 1 / p.beta};
  for (int i = 0; i < kOperands; ++i) result.dtypes[i] = operands[i]->buffer.dtype;
  result.vectors = count_vectors(result.space, 16 / size_of(p.input.buffer.dtype));
  return result;
}

// Returns the number of blocks.
static int64_t forward(const Gpu& gpu, const PointwiseLoss& p, const Strided* losses, LossSums* of_block) {
  const Comparison c = comparison(p, nullptr, losses, nullptr);
  const int64_t blocks = smaller(ceil_div(c.vectors, kThreads), of_block ? max_total_blocks(gpu) : INT32_MAX);
  with_float_type(p.input.buffer.dtype, [&]<typename T>(T) {
    launch(pointwise_forward_kernel<T>, gpu, {.blocks = blocks, .threads = kThreads}, c, of_block);
  });
  return blocks;
}

void pointwise_losses(const Gpu& gpu, const PointwiseLoss& p, const Strided& losses) {
  forward(gpu, p, &losses, nullptr);
}

void pointwise_total(const Gpu& gpu, const PointwiseLoss& p, const Total& total) {
  finish_total(gpu, total, forward(gpu, p, nullptr, total.of_block));
}

void pointwise_backward(const Gpu& gpu, const PointwiseLoss& p, const Strided& grad, Buffer factor,
                        const Strided& grad_input, const Strided& grad_target) {
  const Comparison c = comparison(p, &grad, &grad_input, &grad_target);
  with_float_type(p.input.buffer.dtype, [&]<typename T>(T) {
    launch(pointwise_backward_kernel<T>, gpu, {.blocks = ceil_div(c.vectors, kThreads), .threads = kThreads}, c,
           factor);
  });
}

}  // namespace fastops
