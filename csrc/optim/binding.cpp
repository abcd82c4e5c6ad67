#include "binding/call.h"
#include "optim/optim.h"

namespace fastops {
namespace {

using Tensors = std::vector<Tensor>;

// Presents tensors as flat arrays whose elements correspond. One that is laid out differently goes through a copy.
class Flattener {
 public:
  explicit Flattener(Call& call) : call_(call) {}

  void* like(const Tensor& model, const Tensor& tensor, DType dtype, bool is_written) {
    call_.require(dtype_of(tensor) == dtype && tensor.sizes().equals(model.sizes()),
                  "state and gradients with their parameter's shape and dtype");
    const bool is_flat =
        model.is_contiguous() || !is_dense(model) ? tensor.is_contiguous() : tensor.strides().equals(model.strides());
    if (is_flat) return call_.buffer(tensor).data;
    const Tensor copy = call_.keep_alive(call_.empty_like(model, dtype));
    call_.copy_into(copy, tensor);
    if (is_written) copies_.emplace_back(tensor, copy);
    return call_.buffer(copy).data;
  }

  std::vector<Bundle<1>> singles(const Tensors& tensors, bool is_written) {
    std::vector<Bundle<1>> bundles;
    for (const Tensor& tensor : tensors)
      bundles.push_back({{like(tensor, tensor, dtype_of(tensor), is_written)}, tensor.numel(), float_dtype(tensor)});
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

Rule rule_named(const Call& call, const std::string& name) {
  call.require(name == "sgd" || name == "adam" || name == "rmsprop", "the rule sgd, adam or rmsprop");
  return name == "sgd" ? Rule::sgd : name == "adam" ? Rule::adam : Rule::rmsprop;
}

const float* optional_float(Call& call, const MaybeTensor& scalar) {
  return call.contiguous(scalar, 1, DType::f32).as<float>();
}

// A list that the rule or its options do not need is empty.
void step(Tensors parameters, Tensors gradients, Tensors masters, Tensors step_counts, Tensors first_state,
          Tensors second_state, Tensors third_state, std::string rule, std::vector<double> constants, double lr,
          MaybeTensor lr_tensor, double weight_decay, bool decoupled, bool maximize, MaybeTensor grad_scale,
          MaybeTensor found_inf, MaybeTensor grad_norm, double max_grad_norm) {
  Call call("optimizer_step", parameters.at(0));
  Flattener flat(call);
  std::vector<Bundle<kStepArrays>> bundles;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Tensor& parameter = parameters[i];
    const DType dtype = flat.float_dtype(parameter), state_dtype = masters.empty() ? dtype : accumulator_of(dtype);
    const auto state = [&](const Tensors& list) {
      return list.empty() ? nullptr : flat.like(parameter, list.at(i), state_dtype, true);
    };
    bundles.push_back(
        {{flat.like(parameter, parameter, dtype, true), flat.like(parameter, gradients.at(i), dtype, false),
          state(masters), step_counts.empty() ? nullptr : call.contiguous(step_counts.at(i), 1, DType::f32).data,
          state(first_state), state(second_state), state(third_state)},
         parameter.numel(),
         dtype});
  }
  const auto scalar = [&](const MaybeTensor& tensor) {
    return tensor ? call.contiguous(tensor, 1, flat.float_dtype(*tensor)) : Buffer{};
  };
  optimizer_step(call.gpu(), bundles,
                 {.rule = rule_named(call, rule),
                  .constants = {constants.at(0), constants.at(1), constants.at(2)},
                  .lr = lr,
                  .lr_tensor = scalar(lr_tensor),
                  .weight_decay = weight_decay,
                  .decoupled = decoupled,
                  .maximize = maximize,
                  .has_masters = !masters.empty(),
                  .grad_scale = optional_float(call, grad_scale),
                  .found_inf = optional_float(call, found_inf),
                  .grad_norm = scalar(grad_norm),
                  .max_grad_norm = max_grad_norm});
  flat.write_back();
}

Tensor norm_of_all(Tensors tensors, double p, MaybeTensor divisor, ScalarType dtype) {
  Call call("total_norm", tensors.at(0));
  Flattener flat(call);
  const auto bundles = flat.singles(tensors, false);
  Tensor norm = call.empty({}, dtype_of(dtype));
  flat.float_dtype(norm);
  total_norm(call.gpu(), bundles, p, optional_float(call, divisor),
             call.workspace(count_chunks(bundles), DType::f64).as<double>(), call.buffer(norm));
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
  library.impl("optimizer_step", TORCH_BOX(&step));
  library.impl("total_norm", TORCH_BOX(&norm_of_all));
  library.impl("clip_to_norm", TORCH_BOX(&clip_to_norm));
}

}  // namespace fastops
