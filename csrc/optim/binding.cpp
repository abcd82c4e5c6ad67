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

  // 8-bit state has no layout of its own: its elements are in the order in which like() presents the model's.
  void* quantized(const Tensor& model, const Tensor& state) const {
    call_.require(call_.holds(state) && state.scalar_type() == ScalarType::Byte && state.is_contiguous() &&
                      state.numel() >= quantized_bytes(model.numel()) &&
                      reinterpret_cast<uintptr_t>(state.const_data_ptr()) % 8 == 0,
                  "8-bit state on its parameter's device, contiguous and aligned, with 17 bytes for 16 elements");
    return state.mutable_data_ptr();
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
  if (name == "muon") return Rule::muon;
  call.require(name == "sgd" || name == "adam" || name == "rmsprop", "the rule sgd, adam, rmsprop or muon");
  return name == "sgd" ? Rule::sgd : name == "adam" ? Rule::adam : Rule::rmsprop;
}

const float* optional_float(Call& call, const MaybeTensor& scalar) {
  return call.contiguous(scalar, 1, DType::f32).as<float>();
}

Buffer optional_scalar(Call& call, const MaybeTensor& scalar) {
  call.require(!scalar || dtype_of(*scalar) <= DType::f64, "floating-point tensors");
  return call.contiguous(scalar, 1);
}

GradientScaling scaling_of(Call& call, const MaybeTensor& grad_scale, const MaybeTensor& found_inf,
                           const MaybeTensor& grad_norm, double max_grad_norm) {
  return {optional_float(call, grad_scale), optional_float(call, found_inf), optional_scalar(call, grad_norm),
          max_grad_norm};
}

// A list that the rule or its options do not need is empty.
void step(Tensors parameters, Tensors gradients, Tensors masters, Tensors step_counts, Tensors first_state,
          Tensors second_state, Tensors third_state, std::string rule_name, std::vector<double> constants, double lr,
          MaybeTensor lr_tensor, double weight_decay, bool decoupled, bool maximize, MaybeTensor grad_scale,
          MaybeTensor found_inf, MaybeTensor grad_norm, double max_grad_norm, bool stochastic_rounding,
          std::vector<int64_t> ids) {
  Call call("optimizer_step", parameters.at(0));
  const Rule rule = rule_named(call, rule_name);
  const bool is_quantized = !first_state.empty() && first_state[0].scalar_type() == ScalarType::Byte;
  call.require(!is_quantized || (rule == Rule::adam && !second_state.empty()), "8-bit state only for Adam's moments");
  call.require(!(is_quantized || stochastic_rounding) || (!step_counts.empty() && !ids.empty()),
               "step counts and ids, for the random bits");
  Flattener flat(call);
  std::vector<Bundle<kStepArrays>> bundles;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Tensor& parameter = parameters[i];
    const DType dtype = flat.float_dtype(parameter), state_dtype = masters.empty() ? dtype : accumulator_of(dtype);
    const auto state = [&](const Tensors& list, bool in_8_bits) -> void* {
      if (list.empty()) return nullptr;
      return in_8_bits ? flat.quantized(parameter, list.at(i)) : flat.like(parameter, list.at(i), state_dtype, true);
    };
    bundles.push_back(
        {{flat.like(parameter, parameter, dtype, true),
          flat.like(parameter, gradients.at(i), rule == Rule::muon ? DType::f16 : dtype, false), state(masters, false),
          step_counts.empty() ? nullptr : call.contiguous(step_counts.at(i), 1, DType::f32).data,
          state(first_state, is_quantized), state(second_state, is_quantized), state(third_state, is_quantized)},
         parameter.numel(),
         dtype,
         ids.empty() ? 0 : uint32_t(ids.at(i))});
  }
  optimizer_step(call.gpu(), bundles,
                 {.rule = rule,
                  .constants = {constants.at(0), constants.at(1), constants.at(2)},
                  .lr = lr,
                  .lr_tensor = optional_scalar(call, lr_tensor),
                  .weight_decay = weight_decay,
                  .decoupled = decoupled,
                  .maximize = maximize,
                  .has_masters = !masters.empty(),
                  .rounds_stochastically = stochastic_rounding,
                  .quantized_states = is_quantized ? 2 + !third_state.empty() : 0,
                  .scaling = scaling_of(call, grad_scale, found_inf, grad_norm, max_grad_norm)});
  flat.write_back();
}

std::tuple<Tensor, Tensor> advance_momentum(Tensors gradients, Tensors buffers, double momentum, bool nesterov,
                                            MaybeTensor grad_scale, MaybeTensor found_inf, MaybeTensor grad_norm,
                                            double max_grad_norm) {
  Call call("muon_momentum", gradients.at(0));
  Flattener flat(call);
  const DType dtype = flat.float_dtype(gradients[0]), buffer_dtype = dtype_of(buffers.at(0));
  call.require(buffer_dtype == dtype || buffer_dtype == accumulator_of(dtype),
               "buffers in the gradients' dtype or float32");
  const int64_t matrices = gradients.size(), size = gradients[0].numel();
  Shape shape = shape_of(gradients[0]);
  shape.insert(shape.begin(), matrices);
  const Tensor directions = call.empty(shape, DType::bf16), squares = call.empty({matrices}, DType::f32);
  const Shape strides = strides_of(directions);
  const Tensor model = view_of(directions, gradients[0].sizes(), Shape(strides.begin() + 1, strides.end()));
  bf16* const first = call.buffer(directions).as<bf16>();
  std::vector<Bundle<kMomentumArrays>> bundles;
  for (int64_t i = 0; i < matrices; ++i) {
    bundles.push_back({{flat.like(model, gradients[i], dtype, false),
                        flat.like(model, buffers.at(i), buffer_dtype, true), first + i * size},
                       size,
                       dtype});
  }
  muon_momentum(
      call.gpu(), bundles,
      {momentum, nesterov, buffer_dtype != dtype, scaling_of(call, grad_scale, found_inf, grad_norm, max_grad_norm)},
      call.workspace(count_chunks(bundles), DType::f32).as<float>(), call.buffer(squares).as<float>());
  flat.write_back();
  return {directions, squares};
}

Tensor normalize(Tensor directions, Tensor squares, double eps, double scale, int64_t rows, int64_t cols) {
  Call call("muon_normalize", directions);
  call.require(directions.dim() == 3 && directions.size(1) <= rows && directions.size(2) <= cols && cols % 8 == 0 &&
                   larger(rows, cols / 8) <= INT32_MAX,
               "a batch of matrices that fit the padded size, whose columns are a multiple of 8");
  const int64_t matrices = directions.size(0);
  Tensor out = call.empty({matrices, rows, cols}, DType::f16);
  muon_normalize(call.gpu(), {.directions = call.contiguous(directions, directions.numel(), DType::bf16).as<bf16>(),
                              .squares = call.contiguous(squares, matrices, DType::f32).as<float>(),
                              .out = call.buffer(out).as<f16>(),
                              .matrices = matrices,
                              .rows = directions.size(1),
                              .cols = directions.size(2),
                              .padded_rows = rows,
                              .padded_cols = cols,
                              .eps = float(eps),
                              .scale = float(scale)});
  return out;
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
  library.impl("muon_momentum", TORCH_BOX(&advance_momentum));
  library.impl("muon_normalize", TORCH_BOX(&normalize));
  library.impl("total_norm", TORCH_BOX(&norm_of_all));
  library.impl("clip_to_norm", TORCH_BOX(&clip_to_norm));
}

}  // namespace fastops
