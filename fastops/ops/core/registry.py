"""Turns a Python function into a torch.library op, with its fake and its gradient.

@kernel("family", "(Tensor x) -> Tensor")
def twice_op(x):                     # the mathematics of fastops::twice, which runs wherever the kernel does not
    return 2 * x

@twice_op.outputs
def _(x):                            # empty results, laid out as the binding lays them out
    return x.new_empty(x.shape)

@twice_op.gradient()
def _(ctx, grad):
    return (twice_op(grad),)

Derivatives that no formula gives come from the mathematics. Under torch.func and in forward mode every op runs it in
place of its kernel. With `create_graph=True` so do the kernels that have no formula, such as those of backward passes.
"""

import re
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import is_grad_enabled
from torch.compiler import is_compiling
from torch.overrides import has_torch_function_unary

from fastops import toolchain
from fastops.ops.core.cache_key import tag_compile_caches
from fastops.ops.core.cost import Cost
from fastops.ops.core.plain import run_plain, tensors_in
from fastops.ops.core.torch_internals import (
    any_requires_grad,
    bare_apply,
    below_autograd,
    boxed_call,
    declare_to_inductor,
    dispatch_mode_count,
    is_exporting_to_onnx,
    is_transformed,
)

Body = Callable[..., Any]
Save = Callable[[Any, tuple[Any, ...], Any], None]

OPERATORS: dict[str, "Operator"] = {}
library = torch.library.Library("fastops", "DEF")

_first_call = threading.local()
# Inductor finds out at an op's first use that it has no lowering. Older versions then describe the arguments for a log,
# by a recursion that doubles with every residual block, so that a ResNet never finishes compiling.
_INDUCTOR_MUST_BE_TOLD = torch.__version__ < "2.14"


def autograd_node(name: str, forward: Body, backward: Body) -> Body:
    """The `apply` of an autograd.Function. It takes two thirds of the host time of `register_autograd`."""
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return bare_apply(type(f"Fastops{name.title().replace('_', '')}", (torch.autograd.Function,), methods))


class Operator:
    """A registered op. Call it with positional arguments."""

    def __init__(self, name: str, body: Body, signature: str, family: str | None) -> None:
        self.name, self.body, self.family = name, body, family
        self.cost = Cost()
        self.allocate: Any = None
        self._node: Body | None = None
        library.define(name + signature, tags=(torch.Tag.pt2_compliant_tag,))
        self.op = getattr(torch.ops.fastops, name).default
        self._boxed = boxed_call(self.op)
        library.impl(name, self._load_or_run_plain if family else body, "CompositeExplicitAutograd")
        if family and "?" in signature.rpartition("->")[2]:  # `is_grads_batched` cannot loop over such an op.
            library.impl(name, self.plain, "Batched")
        if signature.endswith("-> ()"):
            self.outputs(lambda *_: None)
        OPERATORS[name] = self

    def __call__(self, *args: Any) -> Any:
        if is_compiling():
            return self.plain(*args) if is_exporting_to_onnx() else self.op(*args)
        if is_transformed():
            return self.plain(*args)
        if is_grad_enabled() and any_requires_grad(*args):
            return (self._node or self.plain)(*args)
        if self.family is None and dispatch_mode_count() == 0:
            return self.body(*args)  # Nothing is watching, so a composite need not pass through the dispatcher.
        return self.run(*args)

    def run(self, *args: Any) -> Any:
        """Through the dispatcher, with no gradient."""
        call = self.op if has_torch_function_unary(args[0]) else self._boxed
        try:
            if self._node is None:
                return call(*args)
            with below_autograd():
                return call(*args)
        except RuntimeError as error:
            # The stable ABI cannot throw torch's own type, which code that shrinks a batch catches.
            if type(error) is RuntimeError and str(error).startswith("CUDA out of memory"):
                raise torch.OutOfMemoryError(*error.args) from None
            # torch 2.16 no longer makes a ValueError of a binding's std::invalid_argument.
            if type(error) is RuntimeError and re.match(r"fastops[:.].*[:;] expected ", str(error)):
                raise ValueError(*error.args) from None
            raise

    def plain(self, *args: Any) -> Any:
        """By PyTorch's own operations, on any device."""
        return run_plain(self.body, self.allocate, args) if self.family else self.body(*args)

    def outputs(self, allocate: Body) -> Body:
        """Registers the fake. The plain implementation's results are rounded into what it allocates."""

        def fake(*args: Any) -> Any:
            tag_compile_caches()
            if _INDUCTOR_MUST_BE_TOLD:
                declare_to_inductor(self.op)
            return allocate(*args)

        self.allocate = allocate
        torch.library.register_fake(self.op, fake, lib=library)
        return allocate

    def gradient(self, save: Save | None = None, *, outputs: int = 1) -> Callable[[Body], Body]:
        """Registers `formula(ctx, *grads)` for the first `outputs` results. The rest are only for saving.

        A Function alone would lose its gradient under `torch.export`, so the formula is registered both ways.
        """

        def register(formula: Body) -> Body:
            def setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
                ctx.set_materialize_grads(False)
                if type(output) is tuple:
                    ctx.mark_non_differentiable(*output[outputs:])
                if save:
                    save(ctx, inputs, output)

            def forward(ctx: Any, *args: Any) -> Any:
                output = self.run(*args) if self.family else self.body(*args)
                setup(ctx, args, output)
                return output

            def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
                needs = ctx.needs_input_grad
                if grads[0] is None and all(grad is None for grad in grads[1:outputs]):
                    return (None,) * len(needs)
                results = formula(ctx, *grads[:outputs])
                return tuple([results[i] if needed else None for i, needed in enumerate(needs)])

            self._node = autograd_node(self.name, forward, backward)
            torch.library.register_autograd(self.op, backward, setup_context=setup, lib=library)
            return formula

        return register

    def _load_or_run_plain(self, *args: Any) -> Any:
        """Serves every device that has no kernel. Once a family is loaded, its CUDA kernels outrank this."""
        assert self.family
        if not any(tensor.is_cuda for tensor in tensors_in(args)):
            return self.plain(*args)
        retrying: set[str] = _first_call.__dict__.setdefault("retrying", set())
        if self.name in retrying:
            raise RuntimeError(f"the {self.family} library has no CUDA kernel for fastops::{self.name}")
        toolchain.load(self.family)
        retrying.add(self.name)
        try:
            return self.op(*args)
        finally:
            retrying.discard(self.name)


def kernel(family: str, signature: str) -> Callable[[Body], Operator]:
    """An op whose CUDA kernel is in csrc/<family>. The decorated function is its plain implementation.

    The op has the function's name, without an `_op` that sets it apart from a public function.
    """
    return lambda plain: Operator(plain.__name__.removesuffix("_op"), plain, signature, family)


def composite(signature: str) -> Callable[[Body], Operator]:
    """An op that calls other ops, on every device. torch.compile sees it as a whole."""
    return lambda body: Operator(body.__name__.removesuffix("_op"), body, signature, None)
