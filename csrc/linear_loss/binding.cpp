#include "binding/upstream.h"
#include "gemm/product.h"
#include "linear_loss/divergence.h"
#include "linear_loss/linear_loss.h"

namespace fastops::linear_loss {
namespace {

using gemm::Matrix;

// The output layer, or its rows for some of the classes.
struct Head {
  Tensor weight;
  MaybeTensor bias;
  bool allow_tf32;

  int64_t classes() const { return weight.size(0); }

  gemm::Product product(Call& call, const Tensor& x) const {
    call.require(x.dim() == 2 && weight.dim() == 2, "a 2-D input and weight");
    return {call, Matrix::batched(call, x), Matrix::batched(call, weight).t(), allow_tf32};
  }

  bool is_fused(Call& call, const Tensor& x, const Options& options) const {
    return product(call, x).path() == Path::sm90 && dtype_of(x) == DType::bf16 && options.smoothing == 0 &&
           classes() > 0;
  }

  void store_logits(const Tensor& logits, const Tensor& x) const {
    using torch::stable::detail::from;
    const Tensor transposed = view_of(weight, {weight.size(1), classes()}, {weight.stride(1), weight.stride(0)});
    StableIValue stack[] = {from(logits), from(x), from(transposed), from(bias), from(false), from(allow_tf32)};
    TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("fastops::gemm_into", "", stack, TORCH_ABI_VERSION));
  }
};

Buffer per_token(Call& call, const MaybeTensor& tensor, const Tensor& x, int64_t width = 1) {
  call.require(!tensor || tensor->is_contiguous(), "contiguous losses, summaries and row scales");
  return call.contiguous(tensor, x.size(0) * width, accumulator_of(dtype_of(x)));
}

Block block_of(Call& call, const Tensor& x, const Head& head, const Tensor& target, const MaybeTensor& class_weight,
               const Tensor& summaries, int64_t first_class, int64_t vocabulary, const Options& options) {
  call.require(first_class >= 0 && first_class + head.classes() <= vocabulary, "classes within the vocabulary");
  const Buffer summary_buffer = per_token(call, summaries, x, 4);
  call.require(reinterpret_cast<uintptr_t>(summary_buffer.data) % 16 == 0, "aligned summaries");
  return {.tokens = x.size(0),
          .first_class = first_class,
          .classes = head.classes(),
          .vocabulary = vocabulary,
          .target = call.indices(target, x.size(0)),
          .class_weight = call.side_operand(class_weight, vocabulary, accumulator_of(dtype_of(x))),
          .options = options,
          .summaries = summary_buffer};
}

void run(Call& call, Block block, const Tensor& x, const Head& head, const MaybeTensor& grad_logits) {
  if (block.tokens == 0) return;
  block.stride = grad_logits ? grad_logits->stride(0) : round_up(block.classes, 64);
  if (grad_logits) {
    block.grad_logits = call.buffer(*grad_logits);
    block.kept_classes = block.losses ? grad_logits->size(1) : block.classes;
    call.require(shape_of(*grad_logits) == Shape{block.tokens, block.kept_classes} &&
                     block.kept_classes <= block.classes && block.grad_logits.dtype == dtype_of(x) &&
                     (grad_logits->stride(1) == 1 || block.kept_classes <= 1),
                 "grad_logits like the logits, with contiguous rows");
  }
  const bool fits_tma = reinterpret_cast<uintptr_t>(block.grad_logits.data) % 16 == 0 && block.stride % 8 == 0;
  if (!fits_tma || !head.is_fused(call, x, block.options)) {
    const Tensor logits =
        grad_logits && block.kept_classes == block.classes
            ? *grad_logits
            : call.empty({block.tokens, block.classes}, {round_up(block.classes, 64), 1}, dtype_of(x));
    head.store_logits(logits, x);
    return from_stored_logits(call.gpu(), block, call.buffer(logits), logits.stride(0));
  }
  gemm::Product product = head.product(call, x);
  product.set_bias(head.bias);
  product.set_operands();
  const int64_t scratch = block.losses ? block.tokens * fused_scratch_size(block.classes, bool(block.statistics)) : 0;
  from_fused_product(call.gpu(), block, product.p, call.workspace(scratch, DType::f32).as<float>());
}

Tensor rows_of(const Tensor& tensor, int64_t start, int64_t count) {
  Shape shape = shape_of(tensor);
  shape[0] = smaller(count, shape[0] - start);
  return view_of(tensor, shape, strides_of(tensor), start * tensor.stride(0));
}

constexpr int kStatistics = sizeof(Statistics<float>) / sizeof(float);

void summarize(const Tensor& losses, const Tensor& summaries, const MaybeTensor& statistics,
               const MaybeTensor& grad_logits, const MaybeTensor& row_scales, const Tensor& x, const Head& head,
               const Tensor& target, const MaybeTensor& class_weight, const Options& options, double headroom,
               int64_t workspace_bytes) {
  Call whole("summarize_logits", x);
  const bool fused = head.is_fused(whole, x, options);
  const int64_t tokens = x.size(0);
  whole.require(grad_logits.has_value() == row_scales.has_value(), "grad_logits and row scales together");
  for (const Tensor& tensor : {losses, summaries, target, statistics.value_or(losses), grad_logits.value_or(losses),
                               row_scales.value_or(losses)}) {
    whole.require(tensor.dim() > 0 && tensor.size(0) == tokens, "a loss, a summary and a target for each token");
  }

  // Whole grad_logits are the caller's workspace. Without them, chunks are cut here, as their size depends on the path.
  const int64_t token_bytes =
      fused ? 4 * fused_scratch_size(head.classes(), statistics.has_value()) : size_of(dtype_of(x)) * head.classes();
  const int64_t most = larger(workspace_bytes / larger(token_bytes, 1), 1);
  const bool is_whole = grad_logits && grad_logits->dim() == 2 && grad_logits->size(1) == head.classes();
  const int64_t chunk = is_whole ? tokens : most > 256 ? most / 256 * 256 : most;
  for (int64_t start = 0; start < tokens; start += chunk) {
    Call call("summarize_logits", x);
    const auto part = [&](const Tensor& tensor) { return chunk >= tokens ? tensor : rows_of(tensor, start, chunk); };
    const auto part_if = [&](const MaybeTensor& tensor) { return tensor ? MaybeTensor(part(*tensor)) : tensor; };
    const Tensor inputs = part(x);
    Block block = block_of(call, inputs, head, part(target), class_weight, part(summaries), 0, head.classes(), options);
    block.upstream.constant = headroom;
    block.losses = per_token(call, part(losses), inputs);
    block.row_scales = per_token(call, part_if(row_scales), inputs);
    block.statistics = per_token(call, part_if(statistics), inputs, kStatistics);
    run(call, block, inputs, head, part_if(grad_logits));
  }
}

void summarize_logits(Tensor losses, Tensor summaries, MaybeTensor grad_logits, MaybeTensor row_scales, Tensor x,
                      Tensor weight, MaybeTensor bias, Tensor target, MaybeTensor class_weight, int64_t ignore_index,
                      double smoothing, double softcap, double z_loss, double headroom, int64_t workspace_bytes,
                      bool allow_tf32) {
  summarize(losses, summaries, {}, grad_logits, row_scales, x, {weight, bias, allow_tf32}, target, class_weight,
            {ignore_index, smoothing, softcap, z_loss}, headroom, workspace_bytes);
}

void summarize_log_probs(Tensor losses, Tensor summaries, Tensor statistics, MaybeTensor grad_logits,
                         MaybeTensor row_scales, Tensor x, Tensor weight, MaybeTensor bias, Tensor target,
                         int64_t ignore_index, double scale, double softcap, double headroom, int64_t workspace_bytes,
                         bool allow_tf32) {
  summarize(losses, summaries, statistics, grad_logits, row_scales, x, {weight, bias, allow_tf32}, target, {},
            {.ignore_index = ignore_index, .softcap = softcap, .scale = scale}, headroom, workspace_bytes);
}

void log_prob_gradient_into(Tensor out, Tensor summaries, Tensor statistics, MaybeTensor grad, MaybeTensor grad_entropy,
                            Tensor x, Tensor weight, MaybeTensor bias, Tensor target, int64_t ignore_index,
                            double scale, double softcap, int64_t first_class, int64_t vocabulary, bool allow_tf32) {
  Call call("log_prob_gradient_into", x);
  const Head head{weight, bias, allow_tf32};
  const DType accumulator = accumulator_of(dtype_of(x));
  Block block = block_of(call, x, head, target, {}, summaries, first_class, vocabulary,
                         {.ignore_index = ignore_index, .softcap = softcap, .scale = scale});
  block.statistics = per_token(call, statistics, x, kStatistics);
  block.upstream = upstream_of(call, grad, {}, x.size(0), accumulator, grad ? -scale : 0);
  block.entropy_upstream = upstream_of(call, grad_entropy, {}, x.size(0), accumulator, grad_entropy ? scale : 0);
  run(call, block, x, head, out);
}

void divergence_into(MaybeTensor results, MaybeTensor grad_logits, Tensor student, Tensor teacher, MaybeTensor grad,
                     double constant, double beta, double scale, double softcap, double teacher_scale,
                     double teacher_softcap) {
  Call call("divergence_into", student);
  const DType accumulator = accumulator_of(dtype_of(student));
  const auto rows = [&](const Tensor& matrix) {
    call.require(matrix.dim() == 2 && shape_of(matrix) == shape_of(student) &&
                     (matrix.stride(1) == 1 || matrix.size(1) <= 1 || matrix.size(0) == 0),
                 "matrices of one shape, with contiguous rows");
    call.require_accumulates_in(dtype_of(matrix), accumulator);
    return Rows{call.buffer(matrix), matrix.stride(0)};
  };
  call.require(dtype_of(student) == accumulator && dtype_of(teacher) == accumulator, "logits in float32 or float64");
  const DivergenceParams p{.student = {rows(student), scale, softcap},
                           .teacher = {rows(teacher), teacher_scale, teacher_softcap},
                           .tokens = student.size(0),
                           .classes = student.size(1),
                           .beta = beta,
                           .results = per_token(call, results, student, 2),
                           .grad_logits = grad_logits ? rows(*grad_logits) : Rows{},
                           .upstream = upstream_of(call, grad, {}, student.size(0), accumulator, constant)};
  if (p.tokens > 0) divergence(call.gpu(), p);
}

void logit_gradient_into(Tensor out, Tensor summaries, Tensor grad, MaybeTensor factor, Tensor x, Tensor weight,
                         MaybeTensor bias, Tensor target, MaybeTensor class_weight, int64_t ignore_index,
                         double smoothing, double softcap, double z_loss, int64_t first_class, int64_t vocabulary,
                         bool allow_tf32) {
  Call call("logit_gradient_into", x);
  const Head head{weight, bias, allow_tf32};
  Block block = block_of(call, x, head, target, class_weight, summaries, first_class, vocabulary,
                         {ignore_index, smoothing, softcap, z_loss});
  block.upstream = upstream_of(call, grad, factor, x.size(0), accumulator_of(dtype_of(x)));
  run(call, block, x, head, out);
}

Tensor scaled_rows(Tensor x, Tensor row_scales, MaybeTensor grad, MaybeTensor factor, double constant,
                   ScalarType dtype) {
  Call call("scale_rows", x);
  call.require(x.dim() == 2, "a matrix");
  const DType accumulator = accumulator_of(dtype_of(x));
  Tensor out = call.optional_output(dtype, shape_of(x), accumulator);
  scale_rows(call.gpu(), call.buffer(out), call.side_operand(x, x.numel(), accumulator), x.size(0), x.size(1),
             call.contiguous(row_scales, x.size(0), accumulator),
             upstream_of(call, grad, factor, x.size(0), accumulator, constant));
  return out;
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("summarize_logits", TORCH_BOX(&summarize_logits));
  library.impl("logit_gradient_into", TORCH_BOX(&logit_gradient_into));
  library.impl("summarize_log_probs", TORCH_BOX(&summarize_log_probs));
  library.impl("log_prob_gradient_into", TORCH_BOX(&log_prob_gradient_into));
  library.impl("divergence_into", TORCH_BOX(&divergence_into));
  library.impl("scale_rows", TORCH_BOX(&scaled_rows));
}

}  // namespace fastops::linear_loss
