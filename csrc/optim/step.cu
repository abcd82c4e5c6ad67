// p -= lr * rule(g), with the gradient's unscaling and clipping, the weight decay and master weights around it.
//
// A block updates one chunk of one tensor, and issues all the loads of a vector before it computes. Step counts, the
// clipping factor and the decision to skip a step that overflowed stay on the device. Bound by memory: Adam moves 28
// bytes for each float32 parameter, and 10.25 for each bfloat16 one with 8-bit state.
#include "optim/quantized.cuh"
#include "optim/rounding.cuh"
#include "optim/rules.cuh"
#include "optim/table.cuh"

namespace fastops {

using StepTable = Table<kStepArrays>;

struct StepCounts {
  float* of_tensor[StepTable::kCapacity];
};

// A kernel of its own, because every block of the update reads its tensor's count.
__global__ void count_step_kernel(const __grid_constant__ StepCounts counts, StepSettings s) {
  ptx::await_previous_kernel();
  if (!is_skipped(s.scaling)) *counts.of_tensor[threadIdx.x] += 1;
}

// What becomes of the bits of an update that the parameter cannot hold.
enum class Rounding { nearest, stochastic, into_master };

// With 8-bit state the number of moments is a constant, since that kernel has no instructions to spare.
template <typename T, Rounding kRounding, typename AnyRule, int kQuantizedStates = 0>
__global__ void __launch_bounds__(kTableThreads)
    step_kernel(const __grid_constant__ StepTable table, const __grid_constant__ StepSettings s) {
  using A = Accumulator<T>;
  constexpr bool kHasMaster = kRounding == Rounding::into_master, kStochastic = kRounding == Rounding::stochastic;
  using State = std::conditional_t<kHasMaster, A, T>;
  using Gradient = std::conditional_t<std::is_same_v<AnyRule, Muon<A>>, f16, T>;
  constexpr bool kQuantized = kQuantizedStates > 0;
  constexpr int kWidth = kVectorWidth<T, State>, kUsedStates = kQuantized ? kQuantizedStates : AnyRule::kUsedStates;
  using Values = Vec<A, kWidth>;
  const Chunk<kWidth, kStepArrays> chunk(table);
  ptx::await_previous_kernel();
  if (is_skipped(s.scaling)) return;

  void* const* arrays = chunk.bundle->arrays;
  bool has[kStates];
  each_index<kStates>([&](int k) { has[k] = kQuantized ? k < kQuantizedStates : bool(arrays[kFirstState + k]); });
  [[maybe_unused]] const QuantizedChunk<kWidth> quantized[kStates] = {
      {chunk, kFirstState}, {chunk, kFirstState + 1}, {chunk, kFirstState + 2}};
  const float step = arrays[kStepCount] ? *static_cast<const float*>(arrays[kStepCount]) : 0;
  const AnyRule rule(s.constants, step, has);
  const A lr = s.lr_tensor ? read_scalar(s.lr_tensor) : s.lr;
  const A grad_factor = gradient_factor<A>(s.scaling) * (s.maximize ? -1 : 1);
  const A penalty = s.decoupled ? 0 : s.weight_decay, shrink = s.decoupled ? 1 - lr * A(s.weight_decay) : 1;

  chunk.template each<kQuantized>([&](int at) {
    const auto parameters = chunk.template load<T>(kParameter, at);
    const auto gradients = chunk.template load<Gradient>(kGradient, at);
    Packed<State, kWidth> masters;
    std::conditional_t<kQuantized, Codes<kWidth>, Packed<State, kWidth>> states[kStates] = {};
    if constexpr (kHasMaster) masters = chunk.template load<State>(kMaster, at);
    each_index<kUsedStates>([&](int k) FASTOPS_INLINE {
      if (!has[k]) return;
      if constexpr (kQuantized) {
        states[k] = quantized[k].load(at);
      } else {
        states[k] = chunk.template load<State>(kFirstState + k, at);
      }
    });
    Noise<kWidth> noise;
    if constexpr (kStochastic || kQuantized) noise = Noise<kWidth>::draw(chunk.bundle->id, step, chunk.start + at);

    Values p = parameters.unpack(), new_states[kStates] = {};
    each_index<kUsedStates>([&](int k) FASTOPS_INLINE {
      if constexpr (kQuantized) {
        new_states[k] = states[k].template decode<A>(k == 0);
      } else {
        new_states[k] = states[k].unpack();
      }
    });
    FASTOPS_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      // A parameter that is no longer its master's rounding was set from outside, and that value counts.
      if constexpr (kHasMaster) p[i] = widen(narrow<T>(masters.get(i))) == p[i] ? masters.get(i) : p[i];
      A g = gradients.unpack()[i] * grad_factor, state[kStates];
      if (penalty != 0) g += penalty * p[i];
      each_index<kStates>([&](int k) { state[k] = new_states[k][i]; });
      p[i] = p[i] * shrink - lr * rule(g, state);
      each_index<kStates>([&](int k) { new_states[k][i] = state[k]; });
    }

    const auto store = [&]<typename Stored>(Stored, int array, const Values& values) FASTOPS_INLINE {
      if constexpr (kStochastic) {
        chunk.store_packed(array, at, round_stochastically(values, noise));
      } else {
        chunk.template store<Stored>(array, at, values);
      }
    };
    store(T{}, kParameter, p);
    if constexpr (kHasMaster) store(State{}, kMaster, p);
    each_index<kUsedStates>([&](int k) FASTOPS_INLINE {
      if (!has[k]) return;
      if constexpr (kQuantized) {
        quantized[k].store(at, Codes<kWidth>::encode(new_states[k], noise, k == 0));
      } else {
        store(State{}, kFirstState + k, new_states[k]);
      }
    });
  });
}

template <typename T, Rounding kRounding>
auto step_kernel_with(const StepSettings& s) {
  using A = Accumulator<T>;
  if (s.quantized_states == 2) return step_kernel<T, kRounding, Adam<A, true>, 2>;
  if (s.quantized_states == 3) return step_kernel<T, kRounding, Adam<A, true>, 3>;
  if (s.rule == Rule::sgd) return step_kernel<T, kRounding, Sgd<A>>;
  if (s.rule == Rule::muon) return step_kernel<T, kRounding, Muon<A>>;
  return s.rule == Rule::adam ? step_kernel<T, kRounding, Adam<A>> : step_kernel<T, kRounding, RmsProp<A>>;
}

template <typename T>
auto step_kernel_for(const StepSettings& s) {
  if constexpr (is_half<T>) {
    if (s.has_masters) return step_kernel_with<T, Rounding::into_master>(s);
  }
  if constexpr (std::is_same_v<T, bf16>) {
    if (s.rounds_stochastically) return step_kernel_with<T, Rounding::stochastic>(s);
  }
  return step_kernel_with<T, Rounding::nearest>(s);
}

void optimizer_step(const Gpu& gpu, const std::vector<Bundle<kStepArrays>>& bundles, const StepSettings& settings) {
  for_each_table(bundles, [&]<typename T>(T, const StepTable& table) {
    if (table.bundles[0].arrays[kStepCount]) {
      StepCounts counts;
      for (int i = 0; i < table.count; ++i)
        counts.of_tensor[i] = static_cast<float*>(table.bundles[i].arrays[kStepCount]);
      launch(count_step_kernel, gpu, {.blocks = 1, .threads = table.count, .starts_early = true}, counts, settings);
    }
    launch(step_kernel_for<T>(settings), gpu,
           {.blocks = table.chunks(), .threads = kTableThreads, .starts_early = true}, table, settings);
  });
}

}  // namespace fastops
