// The adapters' gradients. Low ranks take the thin kernel, and whatever that cannot do takes the GEMM.
#include "lora/regions.h"

namespace fastops::lora {
namespace {

using Placements = std::vector<Placement>;

// An adapter's ranks among those of a packed matrix, and its columns of the wide one.
struct Span {
  int64_t first_rank, ranks, first_col, cols;
};

bool has_aligned_rows(const Tensor& matrix) {
  return matrix.stride(1) == 1 && matrix.stride(0) % 8 == 0 &&
         reinterpret_cast<uintptr_t>(matrix.const_data_ptr()) % 16 == 0;
}

bool suits_thin_kernel(const Call& call, const Tensor& wide, int64_t packed_ranks, std::span<const Span> spans) {
  return best_path(call.gpu()) != Path::simt && size_of(dtype_of(wide)) == 2 && wide.size(0) > 0 &&
         has_aligned_rows(wide) && packed_ranks % 8 == 0 && spans.size() <= ThinProducts::kMostBands &&
         std::ranges::all_of(spans, [](const Span& span) {
           return span.cols > 0 && span.ranks <= ThinProducts::kMostRanks &&
                  (span.first_rank | span.first_col) % 8 == 0;
         });
}

// Lays out the tiles and their shares of the products, and runs them.
class ThinPass {
 public:
  // The col sums are [ranks][cols] if `is_transposed`.
  ThinPass(Call& call, const Tensor& wide, const MaybeTensor& b, const MaybeTensor& low, std::span<const Span> spans,
           bool is_transposed)
      : is_transposed_(is_transposed) {
    int64_t across = 0, most_ranks = 0;
    for (const Span& span : spans)
      across += ceil_div(span.cols, ThinProducts::kTileCols), most_ranks = larger(most_ranks, span.ranks);
    // One wave of two blocks on a multiprocessor, since more would leave more shares to add.
    const int64_t rows = wide.size(0), wanted = ceil_div(rows, larger(2 * call.gpu().multiprocessors / across, 1));
    p_.wide = call.buffer(wide), p_.wide_stride = wide.stride(0), p_.thin_stride = (b ? b : low)->size(1);
    p_.rows = rows, p_.tile_rows = round_up(larger(wanted, kFewestTileRows), ThinProducts::kStageRows);
    p_.padded_ranks = most_ranks <= 16 ? 16 : 32;
    const auto aligned = [&](const MaybeTensor& thin) -> const uint16_t* {
      if (!thin) return nullptr;
      return call.buffer(thin->is_contiguous() && has_aligned_rows(*thin) ? *thin : call.copy_of(*thin)).as<uint16_t>();
    };
    const uint16_t *all_b = aligned(b), *all_low = aligned(low);
    const auto shares = [&](bool is_wanted, int64_t count) {
      return is_wanted ? call.workspace(count * p_.padded_ranks, DType::f32).as<float>() : nullptr;
    };
    for (const Span& span : spans) {
      const int64_t cols = round_up(span.cols, 8);
      p_.bands[p_.count++] = {
          .first_col = span.first_col,
          .cols = int(span.cols),
          .ranks = int(span.ranks),
          .b = b ? all_b + span.first_col * p_.thin_stride + span.first_rank : nullptr,
          .low = low ? all_low + span.first_rank : nullptr,
          .row_sums = shares(b.has_value(), ceil_div(span.cols, ThinProducts::kTileCols) * rows),
          .col_sums = shares(low.has_value(), ceil_div(p_.rows, p_.tile_rows) * cols),
          .col_sums_strides = {cols * p_.padded_ranks, is_transposed ? 1 : p_.padded_ranks, is_transposed ? cols : 1}};
    }
    multiply(call.gpu(), p_);
  }

  // W b, from column `first_col` of `out` on.
  Placement row_sums(const Call& call, int band, const Region& out, int first_col) const {
    const Band& of = p_.bands[band];
    Placement result = summed(call, out, of.row_sums, p_.padded_ranks, 1);
    result.first_col = first_col, result.source_cols = of.ranks;
    result.shares = ceil_div(of.cols, ThinProducts::kTileCols);
    result.share_stride = int64_t{p_.rows} * p_.padded_ranks;
    return result;
  }

  // As many ranks of W^T low as `out` has, from the band's `first_rank`-th on.
  Placement col_sums(const Call& call, int band, const Region& out, int first_rank, double scale) const {
    const auto& strides = p_.bands[band].col_sums_strides;
    Placement result =
        summed(call, out, p_.bands[band].col_sums + first_rank * strides[2], strides[1 + is_transposed_], scale);
    result.shares = ceil_div(p_.rows, p_.tile_rows), result.share_stride = strides[0];
    return result;
  }

 private:
  static constexpr int kFewestTileRows = 128;

  static Placement summed(const Call& call, const Region& out, float* shares, int64_t stride, double scale) {
    call.require_accumulates_in(dtype_of(out.matrix), DType::f32);
    Placement result = placement(call, out, out, scale);
    result.source = {shares, DType::f32}, result.source_strides[0] = stride, result.source_strides[1] = 1;
    return result;
  }

  ThinProducts p_;
  bool is_transposed_;
};

void gemm_into(const Tensor& out, const Tensor& a, const Tensor& b, bool allow_tf32) {
  using torch::stable::detail::from;
  StableIValue stack[] = {from(out), from(a), from(b), from(std::nullopt), from(false), from(allow_tf32)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("fastops::gemm_into", "", stack, TORCH_ABI_VERSION));
}

// a^T b, unrounded.
Tensor wgrad(Call& call, const Tensor& a, const Tensor& b, bool allow_tf32) {
  const Tensor out = call.keep_alive(call.empty({a.size(1), b.size(1)}, accumulator_of(dtype_of(a))));
  gemm_into(out, view_of(a, {a.size(1), a.size(0)}, {a.stride(1), a.stride(0)}), b, allow_tf32);
  return out;
}

void require_thin(const Call& call, const Tensor& thin, const Tensor& wide, int dim, int64_t ranks) {
  all_of(call, thin).start(call);
  call.require(dtype_of(thin) == dtype_of(wide) && thin.size(0) == wide.size(dim) && thin.size(1) == ranks,
               "operands of matching sizes and dtypes");
}

// Every dimension but the last, as rows.
Tensor as_matrix(Call& call, const Tensor& tensor) {
  if (tensor.dim() == 2) return tensor;
  const auto [rows, cols] = call.as_rows(tensor);
  return view_of(tensor.is_contiguous() ? tensor : call.copy_of(tensor), {rows, cols}, {cols, 1});
}

Region new_gradient(const Call& call, Tensors& results, const Tensor& like) {
  return all_of(call, results.emplace_back(call.empty(like.sizes(), dtype_of(like))));
}

Tensors lora_backward(Tensor grad, MaybeTensor packed_b, MaybeTensor low, Tensors b, std::vector<double> scales,
                      Integers first_rows, Integers first_ranks, bool allow_tf32) {
  Call call("lora_backward", grad);
  require_one_each(call, {b.size(), scales.size(), first_rows.size(), first_ranks.size()});
  call.require(packed_b || low, "packed_b or low");
  Shape shape = shape_of(grad);
  grad = as_matrix(call, grad);
  if (low) low = as_matrix(call, *low);
  const int64_t rows = all_of(call, grad).rows, ranks = all_of(call, packed_b ? *packed_b : *low).cols;
  if (packed_b) require_thin(call, *packed_b, grad, 1, ranks);
  if (low) require_thin(call, *low, grad, 0, ranks);
  std::vector<Span> spans;
  for (size_t i = 0; i < b.size(); ++i) {
    const Span span{first_ranks[i], all_of(call, b[i]).cols, first_rows[i], b[i].size(0)};
    Region{grad, 0, span.first_col, rows, span.cols}.start(call);
    call.require(span.first_rank >= (i ? spans.back().first_rank + spans.back().ranks : 0) &&
                     span.first_rank + span.ranks <= ranks,
                 "adapters that do not overlap");
    spans.push_back(span);
  }

  Tensors results;
  results.reserve(b.size() + 1);
  Placements placements;
  shape.back() = ranks;
  const MaybeTensor grad_low =
      packed_b ? MaybeTensor(as_matrix(call, results.emplace_back(call.empty(shape, dtype_of(grad))))) : std::nullopt;
  if (suits_thin_kernel(call, grad, ranks, spans)) {
    const ThinPass pass(call, grad, packed_b, low, spans, false);
    for (size_t i = 0; packed_b && i < b.size(); ++i) {  // Between them, they also write all the zeros.
      const int64_t begin = i ? first_ranks[i] : 0, end = i + 1 < b.size() ? first_ranks[i + 1] : ranks;
      placements.push_back(pass.row_sums(call, i, {*grad_low, 0, begin, rows, end - begin}, first_ranks[i] - begin));
    }
    for (size_t i = 0; low && i < b.size(); ++i)
      placements.push_back(pass.col_sums(call, i, new_gradient(call, results, b[i]), 0, scales[i]));
  } else {
    if (packed_b) gemm_into(*grad_low, grad, *packed_b, allow_tf32);
    const MaybeTensor total = low ? MaybeTensor(wgrad(call, grad, *low, allow_tf32)) : std::nullopt;
    for (size_t i = 0; low && i < b.size(); ++i) {
      const Region out = new_gradient(call, results, b[i]);
      placements.push_back(
          placement(call, out, {*total, first_rows[i], first_ranks[i], out.rows, out.cols}, scales[i]));
    }
  }
  place(call.gpu(), placements);
  return results;
}

Tensors lora_wgrad(Tensor x, Tensor grad_low, Tensors a, Integers first_ranks, bool allow_tf32) {
  Call call("lora_wgrad", x);
  require_one_each(call, {a.size(), first_ranks.size()});
  x = as_matrix(call, x), grad_low = as_matrix(call, grad_low);
  const int64_t cols = all_of(call, x).cols, ranks = all_of(call, grad_low).cols;
  require_thin(call, grad_low, x, 0, ranks);
  // The adapters share their columns, so together they are one band.
  const Span band[] = {{first_ranks[0], first_ranks.back() + all_of(call, a.back()).rows - first_ranks[0], 0, cols}};
  Region{grad_low, 0, band->first_rank, x.size(0), band->ranks}.start(call);

  std::optional<ThinPass> pass;
  MaybeTensor total;
  if (suits_thin_kernel(call, x, ranks, band)) {
    pass.emplace(call, x, std::nullopt, grad_low, band, true);
  } else {
    const Tensor own =
        view_of(grad_low, {x.size(0), band->ranks}, grad_low.strides(), band->first_rank * grad_low.stride(1));
    total = wgrad(call, own, x, allow_tf32);
  }
  Tensors results;
  results.reserve(a.size());
  Placements placements;
  for (size_t i = 0; i < a.size(); ++i) {
    const Region out = new_gradient(call, results, a[i]);
    const int64_t first = first_ranks[i] - band->first_rank;
    call.require(out.cols == cols && first >= 0 && first + out.rows <= band->ranks, "adapters of the input, in order");
    placements.push_back(pass ? pass->col_sums(call, 0, out, first, 1)
                              : placement(call, out, {*total, first, 0, out.rows, cols}, 1));
  }
  place(call.gpu(), placements);
  return results;
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("lora_backward", TORCH_BOX(&lora_backward));
  library.impl("lora_wgrad", TORCH_BOX(&lora_wgrad));
}

}  // namespace fastops::lora
