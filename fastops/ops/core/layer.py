"""Makes an autograd node and a library op of a fused layer, which is one pair of plain functions:

forward(input, addend, weights, options, wanted) -> (outputs, Saved)
backward(Saved, *grads) -> Gradients

`addend` is a second tensor with a gradient, such as a residual, or None. `weights` is `Parameters`, or a named tuple of
them. `options` is a named tuple of all that has no gradient. `Gradients` starts with those of the first three.
A block is such a pair too, which calls those of its layers. A backward that is given no gradient gives none, so a chain
needs no branches for its frozen end.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, get_type_hints

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from fastops.ops.core.copy import cast_op, to_dtype
from fastops.ops.core.dtypes import MaybeDType, MaybeTensor
from fastops.ops.core.gradients import trained_dtype
from fastops.ops.core.recipes import RECIPES, in_recipe, recipe_of
from fastops.ops.core.registry import Operator, autograd_node, library
from fastops.ops.core.saved import Unsaved, restore_tensors, take_tensors
from fastops.ops.core.signature import Argument, flattened
from fastops.ops.core.torch_internals import (
    any_requires_grad,
    below_autograd,
    has_saved_tensors_hooks,
    is_exporting_to_onnx,
    is_jit_tracing,
    is_transformed,
    retains_graph,
)

Function = Callable[..., Any]


class Parameters(NamedTuple):
    """As a module holds them; or their gradients."""

    weight: MaybeTensor
    bias: MaybeTensor = None


FROZEN = Parameters(None, None)
_PAIRS = (Parameters, *RECIPES.values())


class Adapted(NamedTuple):
    """A linear layer's parameters with LoRA's, or their gradients. Only `Node.adapted` takes these."""

    weight: MaybeTensor
    bias: MaybeTensor
    a: Any
    b: Any
    scale: float = 1.0
    seed: MaybeTensor = None  # of the adapter's dropout, if it has any
    p: float = 0.0
    float8: str | None = None  # the recipe of the base layer


class NoParameters(NamedTuple):
    pass


class Wanted(NamedTuple):
    """The dtypes of the gradients that backward is to give. A parameter says for itself whether it is frozen.

    A forward that is given None in place of this has no backward, and saves nothing.
    """

    input: MaybeDType
    addend: MaybeDType = None


def wanted_after(wanted: Wanted | None, layer: Parameters | None, dtype: torch.dtype) -> Any:
    """For what follows `layer` in a chain: the gradient of its input, unless all before it is frozen."""
    if wanted is None or (wanted.input is dtype and wanted.addend is None):
        return wanted
    flows = wanted.input or wanted.addend or any(map(trained_dtype, layer or ()))
    return Wanted(dtype if flows else None)


def _leaves(weights: Any) -> Sequence[MaybeTensor]:
    if type(weights) in _PAIRS:
        return weights
    return [tensor for pair in weights for tensor in ((None, None) if pair is None else pair)]


def _adapted_leaves(weights: Any) -> Sequence[MaybeTensor]:
    """Four for each layer, since the gradients of one with an adapter may be FROZEN."""
    layers = [weights] if type(weights) in (*_PAIRS, Adapted) else weights
    return [tensor for layer in layers for tensor in (*(layer or ()), None, None, None, None)[:4]]


def flat_arguments(x: Tensor, addend: MaybeTensor, weights: Any, options: Any) -> tuple[Any, ...]:
    """As a layer's op takes them."""
    recipes = [recipe_of(layer) or "" for layer in ([weights] if type(weights) in _PAIRS else weights)]
    return x, addend, *_leaves(weights), *flattened(options), *([",".join(recipes)] if any(recipes) else [])


class Node:
    """A pair, for eager mode.

    What forward saved has no history, which a second derivative needs. So under `create_graph=True`, backward gets what
    `retrace(saved, weights, options, wanted)` gives. By default that runs forward again, from `saved.input`, on the
    kernels' plain implementations. It is None for a pair whose backward needs only its arguments and outputs.
    Outputs after the first `differentiable` have no gradient.

    A call may name a dtype for the input, as autocast does. The cast is then part of the node, which is quicker.
    """

    def __init__(
        self,
        name: str,
        forward: Function,
        backward: Function,
        *,
        retrace: Function | None = NotImplemented,
        differentiable: int | None = None,
        leaves: Function = _leaves,
    ) -> None:
        self._leaves = leaves
        self.name, self.forward, self.backward, self.differentiable = name, forward, backward, differentiable
        self.retrace = self._forward_again if retrace is NotImplemented else retrace
        # Compiled autograd takes no bound method.
        self._apply = autograd_node(name, self._forward, lambda ctx, *grads: self._backward(ctx, *grads))
        self._cast_and_apply = autograd_node(
            name, self._cast_and_forward, lambda ctx, *grads: self._backward_and_cast(ctx, *grads)
        )

    @functools.cached_property
    def adapted(self) -> "Node":
        """The same pair, for weights of which some are `Adapted`."""
        return Node(f"{self.name}_with_lora", self.forward, self.backward, retrace=self.retrace, leaves=_adapted_leaves)

    def __call__(self, x: Tensor, addend: MaybeTensor, weights: Any, options: Any, dtype: MaybeDType = None) -> Any:
        records = is_grad_enabled() and not is_transformed()
        if dtype is not None and x.dtype is not dtype:
            if records and x.requires_grad:
                outputs = self._cast_and_apply(x, addend, weights, (options, dtype), *self._leaves(weights))
                return outputs[1:] if outputs[0].grad_fn.gives_tuple else outputs[1]
            x = cast_op(x, dtype, False)
        if records and any_requires_grad(x, addend, *(parameters := self._leaves(weights))):
            return self._apply(x, addend, weights, options, *parameters)
        return self.forward(x, addend, weights, options, None)[0]

    def _cast_and_forward(self, ctx: Any, x: Tensor, addend: Any, weights: Any, options: Any, *parameters: Any) -> Any:
        """The copy is an output too, which gives it the history that a second derivative needs."""
        ctx.input_dtype, copy = x.dtype, cast_op.run(x, options[1], False)
        outputs = self._forward(ctx, copy, addend, weights, options[0], *parameters)
        ctx.gives_tuple = type(outputs) is tuple
        return (copy, *outputs) if ctx.gives_tuple else (copy, outputs)

    def _backward_and_cast(self, ctx: Any, grad_copy: MaybeTensor, *grads: MaybeTensor) -> tuple[MaybeTensor, ...]:
        grad_x, *others = self._backward(ctx, *grads)
        if grad_copy is not None:
            grad_x = grad_copy if grad_x is None else grad_x + grad_copy
        return None if grad_x is None else to_dtype(grad_x, ctx.input_dtype), *others

    def _forward(self, ctx: Any, x: Tensor, addend: Any, weights: Any, options: Any, *parameters: MaybeTensor) -> Any:
        needs = ctx.needs_input_grad
        wanted = Wanted(x.dtype if needs[0] else None, addend.dtype if needs[1] else None)
        with below_autograd():
            outputs, saved = self.forward(x, addend, weights, options, wanted)
        tensors: list[Tensor] = []
        skeleton = take_tensors(saved, tensors)
        replay: Any = None
        if self.retrace:
            if has_saved_tensors_hooks() and not all([_is_stored(tensor) for tensor in parameters]):
                replay = take_tensors((weights, options, wanted), tensors), None
            else:
                replay = (weights, options, wanted), Unsaved(parameters)
        if self.differentiable and len(outputs) > self.differentiable:
            ctx.mark_non_differentiable(*outputs[self.differentiable :])
        ctx.state = skeleton, replay
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return outputs

    def _backward(self, ctx: Any, *grads: MaybeTensor) -> tuple[MaybeTensor, ...]:
        needs = ctx.needs_input_grad
        if grads[0] is None and all([grad is None for grad in grads]):
            return (None,) * len(needs)
        tensors, (skeleton, replay) = iter(ctx.saved_tensors), ctx.state
        saved = restore_tensors(skeleton, tensors)
        if is_grad_enabled():
            gradients = self.backward(self._retraced(saved, tensors, *replay) if replay else saved, *grads)
        else:
            with below_autograd():
                gradients = self.backward(saved, *grads)
        if not retains_graph():
            ctx.state = None
        return gradients[0], gradients[1] if needs[1] else None, None, None, *self._leaves(gradients[2])

    def _retraced(self, saved: Any, tensors: Any, arguments: Any, unsaved: Unsaved | None) -> Any:
        assert self.retrace
        if unsaved is None:
            return self.retrace(saved, *restore_tensors(arguments, tensors))
        unsaved.unchanged(self.name)
        return self.retrace(saved, *arguments)

    def _forward_again(self, saved: Any, weights: Any, options: Any, wanted: Wanted) -> Any:
        """A pair leaves out its input only if nothing that it saved depends on a tensor with a gradient."""
        return saved if saved.input is None else self.forward(saved.input, None, weights, options, wanted)[1]


def node_for(node: Node, *layers: Any) -> Node:
    return node.adapted if any([type(layer) is Adapted for layer in layers]) else node


def _is_stored(tensor: MaybeTensor) -> bool:
    """Otherwise it was computed, and checkpointing or offloading means to free it."""
    return tensor is None or type(tensor) is torch.nn.Parameter


class Layer(Node):
    """A pair that is also the op `fastops::<name>`, whose schema comes from the annotations of its forward.

    torch.export and torch.jit.trace keep the op. For training, torch.compile traces through it to the kernels of both
    passes. With `has_float8` the op's last argument names each layer's recipe, with commas between.
    """

    def __init__(
        self, name: str, forward: Function, backward: Function, *, has_float8: bool = False, **options: Any
    ) -> None:
        super().__init__(name, forward, backward, **options)
        *hints, _, (_, result) = get_type_hints(forward).items()
        self._arguments = [Argument(hint, name if place < 2 else "") for place, (name, hint) in enumerate(hints)]
        self._has_one_output = result.__args__[0] is Tensor
        schema = ", ".join([entry for argument in self._arguments for entry in argument.schema()])
        schema += ", str? float8=None" * has_float8
        signature = f"({schema}) -> {'Tensor' if self._has_one_output else 'Tensor[]'}"
        self.operator = Operator(name, self._infer, signature, None)
        self.operator.outputs(self._infer)
        library.impl(name, self._autograd_kernel, "Autograd")

    def __call__(self, x: Tensor, addend: MaybeTensor, weights: Any, options: Any, dtype: MaybeDType = None) -> Any:
        if is_compiling() or is_jit_tracing():
            x = x if dtype is None else to_dtype(x, dtype)
            if is_exporting_to_onnx():
                return self.forward(x, addend, weights, options, None)[0]
            return self.operator.op(*flat_arguments(x, addend, weights, options))
        return Node.__call__(self, x, addend, weights, options, dtype)

    def _nested(self, flat: tuple[Any, ...]) -> list[Any]:
        values = iter(flat)
        x, addend, weights, options = [argument.read(values) for argument in self._arguments]
        if recipes := next(values, None):
            layers = map(in_recipe, [weights] if type(weights) is Parameters else weights, recipes.split(","))
            weights = next(layers) if type(weights) is Parameters else weights._make(layers)
        return [x, addend, weights, options]

    def _infer(self, *flat: Any) -> Any:
        with torch.no_grad():
            return self.forward(*self._nested(flat), None)[0]

    def _autograd_kernel(self, *flat: Any) -> Any:
        if is_transformed() or (is_grad_enabled() and any_requires_grad(*flat)):
            return Node.__call__(self, *self._nested(flat))
        with below_autograd():
            return self.operator.op(*flat)
