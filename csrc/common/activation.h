#pragma once

#include <stdexcept>
#include <string>

namespace fastops {

enum class Activation { relu, relu2, gelu, gelu_tanh, silu };

inline Activation activation_named(const std::string& name) {
  if (name == "relu") return Activation::relu;
  if (name == "relu2") return Activation::relu2;
  if (name == "gelu") return Activation::gelu;
  if (name == "gelu_tanh") return Activation::gelu_tanh;
  if (name == "silu") return Activation::silu;
  throw std::invalid_argument("fastops: unknown activation '" + name + "'");
}

}  // namespace fastops
