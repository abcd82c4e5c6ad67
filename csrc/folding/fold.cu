// With m and S the mean and the covariance of x, each row w of the weight has z of mean w m and variance w S w^T.
//
// A block takes four rows, as in small_product.cuh.
#include "common/activation.cuh"
#include "folding/small_product.cuh"

namespace fastops::folding {

__global__ void __launch_bounds__(kProductThreads, 1)
    fold_norm_kernel(Unit unit, const float* products, Buffer bias, Buffer other_bias, Fold out, float* folded_bias) {
  const int first_row = blockIdx.x * kBlockRows, inputs = unit.inputs;
  const Columns columns(inputs);
  const float share = 1 / unit.pixels;
  const float* sums = products + inputs * inputs;
  ptx::await_previous_kernel();
  const Four means = four_at(sums + columns.first) * share;
  if (blockIdx.x == 0 && columns.are_final()) store_aligned(out.means + columns.first, pack<float>(means));
  Rows weights;
  const Rows covariances =
      sum_thread_column<kProductThreads>(with_pointer<float>(unit.weight, [&]<typename T>(T* weight) {
        weight += first_row * inputs;
        weights = Rows::from([&](int row) { return four_at(weight + row * inputs + columns.first); });
        return partial_product(
            inputs,
            [&](int i) {
              return Term<Vec<T, kBlockRows>, Four>{
                  Vec<T, kBlockRows>::from([&](int row) { return weight[row * inputs + i]; }),
                  four_at(products + i * inputs + columns.first), sums[i]};
            },
            [&](const auto& term) {
              return Vec<Four, 2>{Four::from([&](int row) { return widen(term.left[row]); }),
                                  (term.right - means * term.factor) * share};
            });
      }));

  FASTOPS_UNROLL
  for (int row = 0; row < kBlockRows; ++row) {
    const int channel = first_row + row, place = channel * inputs + columns.first;
    const float variance = Relu::at(columns.dot(covariances[row], weights[row])).value;
    const float scale = (unit.gain ? read<float>(unit.gain, channel) : 1) * rsqrt(variance + unit.eps);
    const auto folded = pack<bf16>(weights[row] * scale);
    // By the rounded weight, so that its error multiplies x - m rather than x.
    const float mean = columns.dot(weights[row], means), shift = columns.dot(folded.unpack(), means);
    if (!columns.are_final()) continue;
    store_aligned(out.weight + place, folded);
    store_aligned(out.covariances + place, pack<float>(covariances[row]));
    if (threadIdx.x > 0) continue;
    const auto given = [&](Buffer values) { return values ? read<float>(values, channel) : 0; };
    folded_bias[channel] = given(bias) + given(other_bias) - shift;
    const float moments[] = {unit.pixels, mean, variance * unit.pixels};
    each_index<3>([&](int i) { out.moments[i * unit.outputs + channel] = moments[i]; });
  }
}

void fold(const Gpu& gpu, const Unit& unit, const float* sums, Buffer bias, Buffer other_bias, const Fold& out,
          float* folded_bias) {
  launch(fold_norm_kernel, gpu, small_product_shape(unit.outputs, unit.inputs), unit, sums, bias, other_bias, out,
         folded_bias);
}

}  // namespace fastops::folding
