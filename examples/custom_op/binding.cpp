#include "binding/call.h"
#include "snake.h"

using namespace fastops;

static Tensor run(const MaybeTensor& grad, Tensor x, double frequency) {
  Call call("snake", x);  // Selects the device of x, and its current stream.
  call.require(frequency != 0, "a frequency other than zero");
  Tensor out = call.empty(shape_of(x), dtype_of(x));
  launch_snake(call.gpu(), {.x = call.contiguous(x, x.numel()),
                            .out = call.buffer(out),
                            .grad = call.contiguous(grad, x.numel(), dtype_of(x)),
                            .count = x.numel(),
                            .frequency = frequency});
  return out;
}

static Tensor forward(Tensor x, double frequency) { return run(std::nullopt, x, frequency); }
static Tensor backward(Tensor grad, Tensor x, double frequency) { return run(grad, x, frequency); }

STABLE_TORCH_LIBRARY_IMPL(my_ops, CUDA, library) {
  library.impl("snake", TORCH_BOX(&forward));
  library.impl("snake_backward", TORCH_BOX(&backward));
}
