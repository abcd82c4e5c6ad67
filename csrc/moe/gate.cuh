// The gate and its gradients, on 16 bytes of a hidden row. The products' epilogues and the gate's own kernel share
// them.
//
// Both passes work from the rounded preactivations, so backward makes the very hidden values that forward made.
#pragma once

#include "common/activation.cuh"
#include "common/memory.cuh"
#include "moe/gate.h"

namespace fastops::moe {

// kIsWhole promises that there is a gate, and that the width is a multiple of a vector.
template <typename T, bool kIsWhole>
struct GateVector {
  static constexpr int kSize = kVectorWidth<T>;
  using A = Accumulator<T>;
  using Values = Vec<A, kSize>;

  // The preactivations of one hidden vector, as they lie in memory.
  struct Pair {
    Packed<T, kSize> parts[2];
  };

  const Gate& gate;
  int row, col;

  // Where a part starts in a row of `width` hidden values.
  template <typename Index>
  static FASTOPS_DEVICE Index start_of(GateLayout layout, int part, Index col, Index width) {
    return layout == GateLayout::interleaved ? 2 * col + part * kSize : col + part * width;
  }

  FASTOPS_DEVICE Pair load_preactivations() const {
    Pair pair;
    each_index<2>([&](int part) {
      const T* source = place(gate.preactivations, part);
      pair.parts[part] = kIsWhole ? load_aligned<kSize>(source) : load_packed<kSize>(source, count(part));
    });
    return pair;
  }

  FASTOPS_DEVICE void store_pair(const Rows& rows, const Pair& pair) const {
    each_index<2>([&](int part) { put(place(rows, part), pair.parts[part], count(part)); });
  }

  FASTOPS_DEVICE void forward(const Pair& preactivations) const { store_hidden(evaluate(preactivations).hidden); }

  // Returns dot(grad, hidden).
  FASTOPS_DEVICE A backward(const Pair& preactivations, const Values& grad, A weight) const {
    const auto [hidden, by_gate, by_up] = evaluate(preactivations);
    if (gate.hidden) store_hidden(hidden * weight);
    const Values weighted = grad * weight;
    if (gate.grad_preactivations) store_pair(gate.grad_preactivations, joined(weighted * by_gate, weighted * by_up));
    return (grad * hidden).first(hidden_count(), 0).sum();
  }

 private:
  struct Gated {
    Values hidden, by_gate, by_up;  // with its derivatives
  };

  FASTOPS_DEVICE bool is_interleaved() const { return gate.layout == GateLayout::interleaved; }
  FASTOPS_DEVICE bool has_no_gate() const { return !kIsWhole && gate.layout == GateLayout::none; }
  FASTOPS_DEVICE int hidden_count() const { return kIsWhole ? kSize : smaller(gate.width - col, kSize); }

  FASTOPS_DEVICE int count(int part) const {
    if (is_interleaved()) return 2 * hidden_count() - part * kSize;
    return has_no_gate() && part == 1 ? 0 : hidden_count();
  }

  FASTOPS_DEVICE T* place(const Rows& rows, int part) const {
    return rows.at<T>(row, start_of<int64_t>(gate.layout, part, col, gate.width));
  }

  static FASTOPS_DEVICE void put(T* destination, const Packed<T, kSize>& packed, int count) {
    kIsWhole ? store_aligned(destination, packed) : store_packed(destination, packed, count);
  }

  FASTOPS_DEVICE void store_hidden(const Values& values) const {
    put(gate.hidden.at<T>(row, col), pack<T>(values), hidden_count());
  }

  FASTOPS_DEVICE Pair joined(const Values& of_gate, const Values& of_up) const {
    if (!is_interleaved()) return {pack<T>(of_gate), pack<T>(of_up)};
    const auto from = [&](int first) {
      return pack<T>(Values::from([&](int i) { return i % 2 ? of_up[first + i / 2] : of_gate[first + i / 2]; }));
    };
    return {from(0), from(kSize / 2)};
  }

  FASTOPS_DEVICE Gated evaluate(const Pair& pair) const {
    Values g = pair.parts[0].unpack(), u = pair.parts[1].unpack();
    if (has_no_gate()) return {g, Values::filled(1), {}};
    if (is_interleaved()) {
      const Values low = g, high = u;
      const auto every_other = [&](int first) {
        return Values::from([&](int i) { return (i < kSize / 2 ? low : high)[(first + 2 * i) % kSize]; });
      };
      g = every_other(0), u = every_other(1);
    }
    const GateConstants<A>& c = gate.constants<A>();
    Values bounded_g = g, bounded_u = u;
    if (!gate.is_plain) {  // The comparisons let NaN through.
      bounded_g = g.map([&](A x) { return (x > c.limit ? c.limit : x) * c.alpha; });
      bounded_u = u.map([&](A x) { return (fabs(x) > c.limit ? copysign(c.limit, x) : x) + c.up_offset; });
    }
    Gated gated = activated(bounded_g, bounded_u);
    if (gate.is_plain) return gated;
    each_index<kSize>([&](int i) {
      gated.hidden[i] *= c.inverse_alpha;
      gated.by_gate[i] = g[i] > c.flat_above ? 0 : gated.by_gate[i];
      gated.by_up[i] = fabs(u[i]) > c.flat_above ? 0 : gated.by_up[i] * c.inverse_alpha;
    });
    return gated;
  }

  FASTOPS_DEVICE Gated activated(const Values& g, const Values& u) const {
    Values value, slope;
    with_activation(gate.activation, [&]<typename Function>(Function) FASTOPS_INLINE {
      each_index<kSize>([&](int i) {
        const Activated<A> at = Function::template at<T>(g[i]);
        value[i] = at.value, slope[i] = at.derivative;
      });
    });
    return {value * u, slope * u, value};
  }
};

}  // namespace fastops::moe
