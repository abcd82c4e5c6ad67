"""Turns a Python function into a torch.library op, with its fake and its gradient.

@kernel("family", "(Tensor x) -> Tensor")
def twice(x):                        # the mathematics, which runs wherever the kernel does not
    return 2 * x

@twice.outputs
def _(x):                            # empty results, laid out as the binding lays them out
    return x.new_empty(x.shape)

@twice.gradient()
def _(ctx, grad):
    return (twice(grad),)
"""

import re
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch._C import _are_functorch_transforms_active, _len_torch_dispatch_stack

from fastops import toolchain
from fastops.ops.core.cost import Cost
from fastops.ops.core.gradients import refuse_second_derivative
from fastops.ops.core.torch_internals import is_in_forward_mode

Body = Callable[..., Any]
Save = Callable[[Any, tuple[Any, ...], Any], None]

OPERATORS: dict[str, "Operator"] = {}

_library = torch.library.Library("fastops", "DEF")
_first_call = threading.local()


class Operator:
    """A registered op. Call it with positional arguments."""

    def __init__(self, body: Body, signature: str, family: str | None) -> None:
        self.name = body.__name__
        self.family = family
        self.body = body
        self.cost = Cost()
        self._function: Any = None
        self._allocate: Body | None = None
        _library.define(self.name + signature, tags=(torch.Tag.pt2_compliant_tag,))
        self.op = getattr(torch.ops.fastops, self.name).default
        _library.impl(self.name, self._load_or_run_plain if family else body, "CompositeExplicitAutograd")
        if signature.endswith("-> ()"):
            self.outputs(lambda *_: None)
        OPERATORS[self.name] = self

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.op(*args)
        if self._function is not None and torch.is_grad_enabled():
            # The public `apply` only adds what torch.func needs, at the cost of a pass over the arguments.
            return (self._function.apply if _are_functorch_transforms_active() else self._bare_apply)(*args)
        if self._function is not None and is_in_forward_mode():  # no_grad does not stop tangents.
            return self._function.apply(*args)
        if self.family is None and _len_torch_dispatch_stack() == 0 and not torch.is_grad_enabled():
            return self.body(*args)  # Nothing is watching, so a composite need not pass through the dispatcher.
        return self.without_gradient(*args)

    def outputs(self, allocate: Body) -> Body:
        """Registers the fake. The plain implementation's results are rounded into what it allocates."""
        self._allocate = allocate
        torch.library.register_fake(self.op, allocate, lib=_library)
        return allocate

    def gradient(self, save: Save | None = None, *, outputs: int = 1) -> Callable[[Body], Body]:
        """Registers `formula(ctx, *grads)` for the first `outputs` results. The rest are only for saving.

        A Function takes two thirds of the host time of `register_autograd`, but loses its gradient under
        `torch.export`, so the formula is registered both ways.
        """

        def register(formula: Body) -> Body:
            def setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
                ctx.set_materialize_grads(False)
                if isinstance(output, tuple):
                    ctx.mark_non_differentiable(*output[outputs:])
                if save:
                    save(ctx, inputs, output)

            def forward(ctx: Any, *args: Any) -> Any:
                output = self.without_gradient(*args) if self.family else self.body(*args)
                setup(ctx, args, output)
                return output

            def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
                refuse_second_derivative(self.name)
                needs = ctx.needs_input_grad
                if grads[0] is None and all(grad is None for grad in grads[1:outputs]):
                    return (None,) * len(needs)
                results = formula(ctx, *grads[:outputs])
                return tuple([results[i] if needed else None for i, needed in enumerate(needs)])

            def jvp(ctx: Any, *tangents: Any) -> NoReturn:
                raise NotImplementedError(f"fastops.{self.name} has no forward-mode derivative")

            methods = {method.__name__: staticmethod(method) for method in (forward, backward, jvp)}
            self._function = type(f"Fastops{self.name.title().replace('_', '')}", (torch.autograd.Function,), methods)
            self._bare_apply = super(torch.autograd.Function, self._function).apply  # type: ignore[misc]
            torch.library.register_autograd(self.op, backward, setup_context=setup, lib=_library)
            return formula

        return register

    def without_gradient(self, *args: Any) -> Any:
        """For the body of a composite, which has a gradient of its own."""
        try:
            if self._function is None and not torch.is_grad_enabled():
                return self.op(*args)
            with torch._C._AutoDispatchBelowAutograd():
                return self.op(*args)
        except RuntimeError as error:
            # The stable ABI cannot throw torch's own type, which code that shrinks a batch catches.
            if type(error) is RuntimeError and str(error).startswith("CUDA out of memory"):
                raise torch.OutOfMemoryError(*error.args) from None
            # torch 2.16 no longer makes a ValueError of a binding's std::invalid_argument.
            if type(error) is RuntimeError and re.match(r"fastops[:.].*[:;] expected ", str(error)):
                raise ValueError(*error.args) from None
            raise

    def _load_or_run_plain(self, *args: Any) -> Any:
        """Serves every device that has no kernel. Once a family is loaded, its CUDA kernels outrank this."""
        assert self.family and self._allocate
        flat = [item for arg in args for item in (arg if isinstance(arg, list) else [arg])]
        devices = {item.device.type for item in flat if isinstance(item, torch.Tensor)}
        if "cuda" in devices:
            return self._load_and_retry(self.family, args)
        with torch.autocast(devices.pop(), enabled=False):
            results, outputs = self.body(*args), self._allocate(*args)
        if outputs is not None:
            pairs = zip(outputs, results, strict=True) if isinstance(outputs, tuple) else [(outputs, results)]
            for output, result in pairs:
                if output.numel() > 0:
                    output.copy_(result)
        return outputs

    def _load_and_retry(self, family: str, args: tuple[Any, ...]) -> Any:
        retrying: set[str] = _first_call.__dict__.setdefault("retrying", set())
        if self.name in retrying:
            raise RuntimeError(f"the {family} library has no CUDA kernel for fastops::{self.name}")
        toolchain.load(family)
        retrying.add(self.name)
        try:
            return self.op(*args)
        finally:
            retrying.discard(self.name)


def kernel(family: str, signature: str) -> Callable[[Body], Operator]:
    """An op whose CUDA kernel is in csrc/<family>. The decorated function is its plain implementation."""
    return lambda plain: Operator(plain, signature, family)


def composite(signature: str) -> Callable[[Body], Operator]:
    """An op that calls other ops, on every device. torch.compile sees it as a whole."""
    return lambda body: Operator(body, signature, None)
