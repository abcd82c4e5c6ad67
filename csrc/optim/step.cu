// p -= lr * rule(g), with the gradient's unscaling and clipping, the weight decay and master weights around it.
//
// A block updates one chunk of one tensor, and issues all the loads of a vector before it computes. Step counts, the
// clipping factor and the decision to skip a step that overflowed stay on the device. Bound by memory: Adam moves 28
// bytes for each float32 parameter.
#include "optim/rules.cuh"
#include "optim/table.cuh"

namespace fastops {

using StepTable = Table<kStepArrays>;

FASTOPS_DEVICE bool is_skipped(const StepSettings& s) { return s.found_inf && *s.found_inf != 0; }

struct StepCounts {
  float* of_tensor[StepTable::kCapacity];
};

// A kernel of its own, because every block of the update reads its tensor's count.
__global__ void count_step_kernel(const __grid_constant__ StepCounts counts, StepSettings s) {
  ptx::await_previous_kernel();
  if (!is_skipped(s)) *counts.of_tensor[threadIdx.x] += 1;
}

template <typename A>
FASTOPS_DEVICE A gradient_factor(const StepSettings& s) {
  A factor = s.maximize ? -1 : 1;
  if (s.grad_scale) factor /= *s.grad_scale;
  return s.grad_norm ? factor * clipping_factor<A>(s.grad_norm, s.max_grad_norm) : factor;
}

// State is float with master weights, and otherwise T.
template <typename T, typename State, template <typename> typename RuleOf>
__global__ void __launch_bounds__(kTableThreads)
    step_kernel(const __grid_constant__ StepTable table, const __grid_constant__ StepSettings s) {
  using A = Accumulator<T>;
  constexpr int kWidth = kVectorWidth<T, State>, kUsedStates = RuleOf<A>::kUsedStates;
  constexpr bool kHasMaster = !std::is_same_v<T, State>;
  const Chunk<kWidth, kStepArrays> chunk(table);
  ptx::await_previous_kernel();
  if (is_skipped(s)) return;

  void* const* arrays = chunk.bundle->arrays;
  const bool has[kStates] = {bool(arrays[kFirstState]), bool(arrays[kFirstState + 1]), bool(arrays[kFirstState + 2])};
  const RuleOf<A> rule(s.constants, arrays[kStepCount] ? *static_cast<const float*>(arrays[kStepCount]) : 0, has);
  const A lr = s.lr_tensor ? read_scalar(s.lr_tensor) : s.lr, grad_factor = gradient_factor<A>(s);
  const A penalty = s.decoupled ? 0 : s.weight_decay, shrink = s.decoupled ? 1 - lr * A(s.weight_decay) : 1;

  chunk.each([&](int at) {
    const auto parameters = chunk.template load<T>(kParameter, at), gradients = chunk.template load<T>(kGradient, at);
    Packed<State, kWidth> masters, states[kUsedStates] = {};
    if constexpr (kHasMaster) masters = chunk.template load<State>(kMaster, at);
    FASTOPS_UNROLL
    for (int k = 0; k < kUsedStates; ++k) {
      if (has[k]) states[k] = chunk.template load<State>(kFirstState + k, at);
    }

    Vec<A, kWidth> p = parameters.unpack(), new_states[kUsedStates];
    FASTOPS_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      // A parameter that is no longer its master's rounding was set from outside, and that value counts.
      if constexpr (kHasMaster) p[i] = widen(narrow<T>(masters.get(i))) == p[i] ? masters.get(i) : p[i];
      A g = gradients.unpack()[i] * grad_factor, state[kUsedStates];
      if (penalty != 0) g += penalty * p[i];
      FASTOPS_UNROLL
      for (int k = 0; k < kUsedStates; ++k) state[k] = states[k].unpack()[i];
      p[i] = p[i] * shrink - lr * rule(g, state);
      FASTOPS_UNROLL
      for (int k = 0; k < kUsedStates; ++k) new_states[k][i] = state[k];
    }

    chunk.template store<T>(kParameter, at, p);
    if constexpr (kHasMaster) chunk.template store<State>(kMaster, at, p);
    FASTOPS_UNROLL
    for (int k = 0; k < kUsedStates; ++k) {
      if (has[k]) chunk.template store<State>(kFirstState + k, at, new_states[k]);
    }
  });
}

template <typename T, typename State>
auto step_kernel_for(Rule rule) {
  if (rule == Rule::sgd) return step_kernel<T, State, Sgd>;
  return rule == Rule::adam ? step_kernel<T, State, Adam> : step_kernel<T, State, RmsProp>;
}

void optimizer_step(const Gpu& gpu, const std::vector<Bundle<kStepArrays>>& bundles, const StepSettings& settings) {
  for_each_table(bundles, [&]<typename T>(T, const StepTable& table) {
    if (table.bundles[0].arrays[kStepCount]) {
      StepCounts counts;
      for (int i = 0; i < table.count; ++i)
        counts.of_tensor[i] = static_cast<float*>(table.bundles[i].arrays[kStepCount]);
      launch(count_step_kernel, gpu, {.blocks = 1, .threads = table.count, .starts_early = true}, counts, settings);
    }
    launch(
        settings.has_masters ? step_kernel_for<T, Accumulator<T>>(settings.rule) : step_kernel_for<T, T>(settings.rule),
        gpu, {.blocks = table.chunks(), .threads = kTableThreads, .starts_early = true}, table, settings);
  });
}

}  // namespace fastops
