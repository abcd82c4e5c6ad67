#pragma once

#include "common/activation.h"
#include "common/dtype.h"
#include "common/gpu.h"
#include "common/integer.h"

namespace fastops::narrow_mlp {

constexpr int kMaxLayers = 8, kMaxWidth = 128, kBlockRows = 128;

struct Layer {
  Buffer weight, bias;  // contiguous, in any dtype that accumulates as the input's does; the bias may be absent
  int inputs, outputs;
  int first_parameter;  // where its weight, and then its bias, lie among all the parameters
};

struct Network {
  Layer layers[kMaxLayers];
  int depth;
  Activation activation;
};

// How one call runs. Every layer is padded with zeros to a square of `width`.
struct Plan {
  bool on_tensor_cores;
  int width;
  // Of backward:
  int blocks;
  int64_t stash_elements;  // for a network whose activations outgrow shared memory

  // A packed layer is its weight, the weight's transpose and the bias. Its sums are their gradients, less the
  // transpose.
  constexpr int packed_per_layer() const { return (2 * width + 1) * width; }
  constexpr int sums_per_layer() const { return (width + 1) * width; }
};

Plan plan_for(const Gpu& gpu, const Network& network, DType dtype, int64_t rows);

struct Params {
  Network network;
  Plan plan;
  int64_t rows;
  Buffer x;
  Buffer packed;  // workspace, in the dtype of x
  Buffer y;       // forward's result, or the gradient that backward gets for it

  // Of backward. Either gradient may be absent.
  Buffer grad_x, grad_parameters;
  Buffer sums;   // workspace, in the accumulator's dtype: each block's own sums for each layer
  Buffer stash;  // workspace, in the dtype of x
};

void forward(const Gpu& gpu, const Params& p);
void backward(const Gpu& gpu, const Params& p);

// A backward that leaves the weights' gradients to a GEMM, on tensor cores at the greatest width. It gives each hidden
// layer's values, and the gradient of what its activation got, both as [depth - 1, rows, kMaxWidth], with
// the rows padded to kBlockRows.
void backward_to_hidden(const Gpu& gpu, const Params& p, Buffer hidden, Buffer grad_hidden);

}  // namespace fastops::narrow_mlp
