// What becomes of a product: a bias, a chain of steps, and the stores.
#pragma once

#include <compare>
#include <cstring>

#include "gemm/steps/activate.h"
#include "gemm/steps/bias.h"
#include "gemm/steps/gate.h"
#include "gemm/steps/mul_derivatives.h"
#include "gemm/steps/residual.h"
#include "gemm/steps/rope.h"

namespace fastops::gemm {

template <typename... Members>
struct ChainList {
  template <typename Wanted>
  static constexpr int index_of() {
    static_assert((std::is_same_v<Wanted, Members> || ...), "add this chain to Chains");
    const bool matches[] = {std::is_same_v<Wanted, Members>...};
    int index = 0;
    while (!matches[index]) ++index;
    return index;
  }
};

// The chains that the kernels are compiled for.
using Chains = ChainList<Chain<>,                   // a plain product
                         Chain<AddResidual>,        // a block's last layer, and accumulation
                         Chain<MulDerivatives<1>>,  // an MLP's backward
                         Chain<MulDerivatives<2>>,  // a gated MLP's backward
                         Chain<Activate>,           // an MLP's first layer
                         Chain<Activate, Gate>,     // a gated MLP's first two
                         Chain<Rope>>;              // attention's Q, K and V

// All that a plan needs to know of a chain.
struct ChainTraits {
  int8_t index = 0;  // in Chains
  bool is_basic = true, is_gated = false;
  uint16_t tiles = ~0;  // a bit for each that can run it

  constexpr bool runs_on(TileName tile) const { return tiles >> int(tile) & 1; }
  auto operator<=>(const ChainTraits&) const = default;
};
static_assert(kTileNames <= 8 * sizeof(ChainTraits::tiles));

// Inputs and outputs are row-major [batch, m, n], with one dtype and one row stride.
struct Epilogue {
  Bias bias;
  const void* inputs[kMostInputs] = {};
  void* outputs[kMostOutputs] = {};  // Those after the first may be null, all together.
  DType dtype;                       // the operands', or their accumulator's
  int64_t stride;
  bool accumulates = false;  // see steps/accumulate.h
  ChainTraits chain;
  alignas(8) char arguments[80] = {};  // the chain itself

  template <typename... Steps>
  void set_chain(DType operands, const Steps&... steps) {
    using Given = Chain<Steps...>;
    static_assert(sizeof(Given) <= sizeof(arguments));
    static_assert(Given::kInputs <= kMostInputs && Given::kOutputs <= kMostOutputs);
    const Given given{steps...};
    std::memcpy(arguments, &given, sizeof(given));
    chain = {Chains::index_of<Given>(), Given::kIsBasic, Given::kIsGated, 0};
    for (int tile = 0; tile < kTileNames; ++tile) chain.tiles |= given.fits(TileName(tile), operands) << tile;
  }

  template <typename Wanted>
  constexpr bool has() const {
    constexpr int kIndex = Chains::index_of<Wanted>();
    return chain.index == kIndex;
  }

  // Whether every row of every input and output starts on a multiple of 16 bytes.
  bool has_aligned_rows() const {
    uintptr_t bits = stride * size_of(dtype);
    for (const void* input : inputs) bits |= reinterpret_cast<uintptr_t>(input);
    for (const void* output : outputs) bits |= reinterpret_cast<uintptr_t>(output);
    return bits % 16 == 0;
  }
};

#if FASTOPS_DEVICE_CODE

template <typename Wanted>
__host__ FASTOPS_DEVICE const Wanted& chain_of(const Epilogue& e) {
  return *reinterpret_cast<const Wanted*>(e.arguments);
}

// Calls visit(chain) with the epilogue's chain, on the host or on the device.
#pragma nv_exec_check_disable
template <typename Visit, typename First, typename... Rest>
__host__ FASTOPS_DEVICE void with_chain(const Epilogue& e, Visit&& visit, ChainList<First, Rest...>) {
  if (e.has<First>()) return visit(chain_of<First>(e));
  if constexpr (sizeof...(Rest) > 0) with_chain(e, visit, ChainList<Rest...>{});
}

#pragma nv_exec_check_disable
template <typename Visit>
__host__ FASTOPS_DEVICE void with_chain(const Epilogue& e, Visit&& visit) {
  with_chain(e, visit, Chains{});
}

// Calls visit(steps...) with each of the given steps specialized.
template <typename Visit, typename... Rest>
FASTOPS_DEVICE void specialize_each(Visit&& visit, const auto& first, const Rest&... rest) {
  specialize(first, [&](const auto& special) FASTOPS_INLINE {
    if constexpr (sizeof...(Rest) == 0) {
      visit(special);
    } else {
      specialize_each([&](const auto&... later) FASTOPS_INLINE { visit(special, later...); }, rest...);
    }
  });
}

template <typename Visit>
FASTOPS_DEVICE void specialize_each(Visit&& visit) {
  visit();
}

// Calls visit(steps...) with the chain's steps, ready for apply().
template <typename... Steps, typename Visit>
FASTOPS_DEVICE void with_steps([[maybe_unused]] const Chain<Steps...>& chain, Visit&& visit) {
  specialize_each(visit, static_cast<const Steps&>(chain)...);
}

#endif

}  // namespace fastops::gemm
