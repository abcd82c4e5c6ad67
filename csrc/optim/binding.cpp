#include "binding/call.h"
#include "optim/optim.h"

namespace fastops {
namespace {

using Tensors = std::vector<Tensor>;

// Presents tensors as flat arrays whose elements correspond. One that is laid out differently goes through a copy.
class Flattener {
 public:
  explicit Flattener(Call& call) : call_(call) {}

  void* like(const Tensor& model, const Tensor& tensor, bool is_written) {
    call_.require(tensor.scalar_type() == model.scalar_type() && tensor.sizes().equals(model.sizes()),
                  "state and gradients with their parameter's shape and dtype");
    const bool is_flat =
        model.is_contiguous() || !is_dense(model) ? tensor.is_contiguous() : tensor.strides().equals(model.strides());
    if (is_flat) return call_.buffer(tensor).data;
    const Tensor copy = call_.keep_alive(call_.empty_like(model, dtype_of(model)));
    call_.copy_into(copy, tensor);
    if (is_written) copies_.emplace_back(tensor, copy);
    return call_.buffer(copy).data;
  }

  std::vector<Bundle<1>> singles(const Tensors& tensors, bool is_written) {
    std::vector<Bundle<1>> bundles;
    for (const Tensor& tensor : tensors)
      bundles.push_back({{like(tensor, tensor, is_written)}, tensor.numel(), float_dtype(tensor)});
    return bundles;
  }

  DType float_dtype(const Tensor& tensor) const {
    call_.require(dtype_of(tensor) <= DType::f64, "floating-point tensors");
    return dtype_of(tensor);
  }

  void write_back() const {
    for (const auto& [original, copy] : copies_) call_.copy_into(original, copy);
  }

 private:
  Call& call_;
  std::vector<std::pair<Tensor, Tensor>> copies_;
};

void adam_step(Tensors parameters, Tensors gradients, Tensors means, Tensors squares, Tensors max_squares,
               Tensors steps, double lr, MaybeTensor lr_tensor, double beta1, double beta2, double eps,
               double weight_decay, bool decoupled, bool maximize, MaybeTensor grad_scale, MaybeTensor found_inf) {
  Call call("adam_step", parameters.at(0));
  Flattener flat(call);
  std::vector<Bundle<kAdamArrays>> bundles;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Tensor& parameter = parameters[i];
    bundles.push_back({{flat.like(parameter, parameter, true), flat.like(parameter, gradients.at(i), false),
                        flat.like(parameter, means.at(i), true), flat.like(parameter, squares.at(i), true),
                        max_squares.empty() ? nullptr : flat.like(parameter, max_squares.at(i), true),
                        call.contiguous(steps.at(i), 1, DType::f32).data},
                       parameter.numel(),
                       flat.float_dtype(parameter)});
  }
  if (lr_tensor) flat.float_dtype(*lr_tensor);
  adam(call.gpu(), bundles,
       {lr, call.contiguous(lr_tensor, 1), beta1, beta2, eps, weight_decay, decoupled, maximize,
        call.contiguous(grad_scale, 1, DType::f32).as<float>(), call.contiguous(found_inf, 1, DType::f32).as<float>()});
  flat.write_back();
}

Tensor norm_of_all(Tensors tensors, double p, ScalarType dtype) {
  Call call("total_norm", tensors.at(0));
  Flattener flat(call);
  const auto bundles = flat.singles(tensors, false);
  Tensor norm = call.empty({}, dtype_of(dtype));
  flat.float_dtype(norm);
  total_norm(call.gpu(), bundles, p, call.workspace(count_chunks(bundles), DType::f64).as<double>(), call.buffer(norm));
  return norm;
}

void clip_to_norm(Tensors tensors, Tensor norm, double max_norm) {
  Call call("clip_to_norm", tensors.at(0));
  Flattener flat(call);
  clip(call.gpu(), flat.singles(tensors, true), call.contiguous(norm, 1, flat.float_dtype(norm)), max_norm);
  flat.write_back();
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("adam_step", TORCH_BOX(&adam_step));
  library.impl("total_norm", TORCH_BOX(&norm_of_all));
  library.impl("clip_to_norm", TORCH_BOX(&clip_to_norm));
}

}  // namespace fastops
