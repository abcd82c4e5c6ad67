#include "binding/call.h"
#include "gemm/gemm.h"

namespace fastops::gemm {
namespace {

// Turns a [..., m, k] by [..., k, n] pair with at most two batch dimensions into a Problem, and runs it.
class Product {
 public:
  Product(const char* op, const Tensor& a, const Tensor& b, bool allow_tf32) : call(op, a), a_(a), b_(b) {
    const int rank = a.dim();
    call.require(
        rank >= 2 && rank <= 4 && b.dim() == rank && a.size(-1) == b.size(-2) && dtype_of(a) == dtype_of(b),
        "matrices of one dtype and rank, whose inner sizes agree");
    shape = shape_of(a);
    shape.back() = b.size(-1);
    p = {.dtype = dtype_of(a), .m = a.size(-2), .n = b.size(-1), .k = a.size(-1)};
    for (int dim = 0; dim < rank - 2; ++dim) {
      call.require(a.size(dim) == b.size(dim), "equal batch sizes");
      p.batch[dim + 4 - rank] = a.size(dim);
    }
    // TMA's coordinates are 32-bit.
    const bool is_huge = larger(larger(p.m, p.n), p.k) > INT32_MAX - 512;
    path_ = smaller(path_for(call.gpu(), p.dtype, p.k, allow_tf32), is_huge ? Path::sm80 : Path::sm90);
    p.epilogue.dtype = p.dtype;
    p.epilogue.stride = p.n;
  }

  void set_output_dtype(DType dtype) {
    call.require(dtype == p.dtype || dtype == accumulator_of(p.dtype),
                 "an output in the operands' dtype or float32");
    p.epilogue.dtype = dtype;
  }

  void set_bias(const MaybeTensor& bias) {
    p.epilogue.bias = call.side_operand(bias, p.n, accumulator_of(p.dtype));
  }

  void set_input(int index, const Tensor& tensor) {
    p.epilogue.inputs[index] = call.contiguous(tensor, p.matrices() * p.m * p.n, p.epilogue.dtype).data;
  }

  Tensor new_output(int index, bool wanted = true) {
    Tensor output = call.empty_if(wanted, shape, p.epilogue.dtype);
    p.epilogue.outputs[index] = call.buffer(output).data;
    return output;
  }

  void run(const MaybeTensor& b_up = {}) {
    if (p.matrices() * p.m * p.n == 0) return;
    p.a = operand(a_, -2, p.row_sums ? Layout::transposed : Layout::any);
    p.b = operand(b_, -1, b_up ? Layout::k_contiguous : Layout::any);
    if (b_up) p.b_up = operand(*b_up, -1, Layout::k_contiguous);
    const Plan plan = make_plan(call.gpu(), p, path_);
    const int64_t size = workspace_size(p, plan);
    gemm::run(call.gpu(), p, plan, size ? call.workspace(size, accumulator_of(p.dtype)).data : nullptr);
  }

  Call call;
  Problem p;
  Shape shape;

 private:
  enum class Layout { any, k_contiguous, transposed };

  // Tensor cores load 16-byte pieces. A matrix that does not come in those is first copied into padded rows.
  Operand operand(const Tensor& tensor, int outer_from_end, Layout layout) {
    Shape sizes = shape_of(tensor), strides = strides_of(tensor);
    const int rank = sizes.size(), outer = rank + outer_from_end, k = 2 * rank - 3 - outer;
    const int vector = 16 / size_of(p.dtype);
    const bool k_is_farther = sizes[outer] == 1 ? strides[k] != 1 && sizes[k] > 1
                              : sizes[k] == 1   ? strides[outer] == 1
                                                : strides[k] > strides[outer];
    const bool transposed = layout == Layout::any ? k_is_farther : layout == Layout::transposed;
    const int inner = transposed ? outer : k, middle = transposed ? k : outer;
    if (sizes[inner] == 1) strides[inner] = 1;
    if (sizes[middle] == 1) strides[middle] = vector;

    const void* data = call.buffer(tensor).data;
    bool addressable =
        reinterpret_cast<uintptr_t>(data) % 16 == 0 && strides[inner] == 1 && strides[middle] > 0;
    for (int dim = 0; dim < rank; ++dim) {
      if (dim < rank - 2 && (sizes[dim] == 1 || strides[dim] == 0)) sizes[dim] = 1, strides[dim] = 0;
      addressable &= dim == inner || strides[dim] % vector == 0;
    }
    if (path_ != Path::simt && !addressable) {
      const Tensor source = view_of(tensor, sizes, strides);
      strides[inner] = 1;
      strides[middle] = round_up(sizes[inner], vector);
      for (int64_t dim = rank - 3, extent = strides[middle] * sizes[middle]; dim >= 0;
           extent *= sizes[dim--]) {
        strides[dim] = sizes[dim] == 1 ? 0 : extent;
      }
      const Tensor padded = call.keep_alive(call.empty(sizes, strides, p.dtype));
      call.copy_into(padded, source);
      data = call.buffer(padded).data;
    }
    return {data,
            strides[outer],
            strides[k],
            {rank > 3 ? strides[0] : 0, rank > 2 ? strides[rank - 3] : 0},
            transposed};
  }

  const Tensor &a_, &b_;
  Path path_;
};

Tensor gemm(Tensor a, Tensor b, MaybeTensor bias, MaybeTensor residual, ScalarType dtype, bool allow_tf32) {
  Product product("gemm", a, b, allow_tf32);
  product.set_output_dtype(dtype_of(dtype));
  product.set_bias(bias);
  if (residual) {
    product.p.epilogue.fusion = Fusion::residual;
    product.set_input(0, *residual);
  }
  Tensor out = product.new_output(0);
  product.run();
  return out;
}

void gemm_into(Tensor out, Tensor a, Tensor b, MaybeTensor bias, bool accumulate, bool allow_tf32) {
  Product product("gemm_into", a, b, allow_tf32);
  product.call.require(out.dim() == 2 && shape_of(out) == product.shape &&
                           (out.stride(1) == 1 || out.size(1) <= 1 || out.size(0) == 0),
                       "an output of the product's shape, with contiguous rows");
  product.set_output_dtype(dtype_of(out));
  product.set_bias(bias);
  Epilogue& e = product.p.epilogue;
  e.stride = out.stride(0);
  e.outputs[0] = product.call.buffer(out).data;
  if (accumulate) e.fusion = Fusion::residual, e.inputs[0] = e.outputs[0];
  product.run();
}

std::tuple<Tensor, Tensor> gemm_and_row_sums(Tensor a, Tensor b, ScalarType dtype, ScalarType sums_dtype,
                                             bool allow_tf32) {
  Product product("gemm_and_row_sums", a, b, allow_tf32);
  product.call.require(a.dim() == 2 && product.p.n > 0, "single matrices, and a product with columns");
  product.set_output_dtype(dtype_of(dtype));
  Tensor out = product.new_output(0);
  Tensor sums = product.call.optional_output(sums_dtype, {product.p.m}, accumulator_of(product.p.dtype));
  product.p.row_sums = product.call.buffer(sums);
  product.run();
  return {out, sums};
}

std::tuple<Tensor, Tensor> gemm_activate(Tensor a, Tensor b, MaybeTensor bias, std::string activation,
                                         bool keep_slope, bool allow_tf32) {
  Product product("gemm_activate", a, b, allow_tf32);
  product.p.epilogue.fusion = Fusion::activate;
  product.p.epilogue.activation = activation_named(activation);
  product.set_bias(bias);
  Tensor out = product.new_output(0), slope = product.new_output(1, keep_slope);
  product.run();
  return {out, slope};
}

std::tuple<Tensor, Tensor, Tensor> gemm_gate(Tensor a, Tensor b_gate, Tensor b_up, std::string activation,
                                             bool keep_slopes, bool allow_tf32) {
  Product product("gemm_gate", a, b_gate, allow_tf32);
  product.call.require(
      a.dim() == 2 && shape_of(b_up) == shape_of(b_gate) && dtype_of(b_up) == dtype_of(b_gate),
      "two single weights of one shape and dtype");
  product.p.epilogue.fusion = Fusion::gate;
  product.p.epilogue.activation = activation_named(activation);
  Tensor out = product.new_output(0), gate_slope = product.new_output(1, keep_slopes),
         up_slope = product.new_output(2, keep_slopes);
  product.run(b_up);
  return {out, gate_slope, up_slope};
}

std::tuple<Tensor, Tensor> gemm_chain(Tensor a, Tensor b, Tensor slope, MaybeTensor second_slope,
                                      bool allow_tf32) {
  Product product("gemm_chain", a, b, allow_tf32);
  product.p.epilogue.fusion = second_slope ? Fusion::chain_gate : Fusion::chain;
  product.set_input(0, slope);
  if (second_slope) product.set_input(1, *second_slope);
  Tensor first = product.new_output(0), second = product.new_output(1, second_slope.has_value());
  product.run();
  return {first, second};
}

}  // namespace

FASTOPS_KERNELS(library) {
  library.impl("gemm", TORCH_BOX(&gemm));
  library.impl("gemm_into", TORCH_BOX(&gemm_into));
  library.impl("gemm_and_row_sums", TORCH_BOX(&gemm_and_row_sums));
  library.impl("gemm_activate", TORCH_BOX(&gemm_activate));
  library.impl("gemm_gate", TORCH_BOX(&gemm_gate));
  library.impl("gemm_chain", TORCH_BOX(&gemm_chain));
}

}  // namespace fastops::gemm
