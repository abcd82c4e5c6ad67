"""A linear layer's parameters, as a product takes them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastops.ops.core.copy import cast_each, cat, to_dtype
from fastops.ops.core.dtypes import MaybeDType, MaybeTensor, accumulator
from fastops.ops.core.gradients import trained_dtype
from fastops.ops.core.layer import Adapted, Parameters, Wanted
from fastops.ops.core.recipes import recipe_of
from fastops.ops.core.torch_internals import has_gradient_hooks, raw_stream, reaches_every_leaf
from fastops.ops.layers import float8, lora


class Training:
    """Which gradients a layer's parameters need, by their dtypes, and where the weight's accumulates."""

    __slots__ = ("bias", "is_trained", "layers", "leaf", "reads_input", "stored", "weight")

    def __init__(self, weight: MaybeDType, bias: MaybeDType, dtype: torch.dtype, leaf: MaybeTensor = None) -> None:
        self.stored, self.bias, self.leaf = weight, bias, leaf
        self.is_trained = weight is not None or bias is not None
        # A product gives its operands' dtype or float32, so one half type under autocast to the other is cast after.
        self.weight = weight if weight is None or weight is dtype else accumulator(weight)
        self.reads_input, self.layers = weight is not None, 0  # The second counts those of a stack with adapters.

    def add(self, adapters: Sequence[lora.Adapter], layers: int = 0) -> None:
        self.reads_input |= any([adapter.a.requires_grad for adapter in adapters])
        self.is_trained |= self.reads_input or any([adapter.b.requires_grad for adapter in adapters])
        self.layers = layers

    def gradients(self, weight: MaybeTensor, bias: MaybeTensor) -> Parameters:
        """From the kernel's."""
        is_done = weight is None or self.stored is None or self.stored is self.weight
        return Parameters(weight if is_done else to_dtype(weight, self.stored), bias)  # type: ignore[arg-type]

    def existing_gradient(self) -> MaybeTensor:
        """The weight's `.grad`, if a kernel may add to it in place of autograd, with nothing to tell the difference.

        DDP and FSDP hook autograd's accumulation where Python cannot see it, and streams are ordered by autograd.
        """
        leaf = self.leaf
        total = None if leaf is None else leaf.grad
        if leaf is None or total is None or torch.is_grad_enabled() or torch.compiler.is_compiling():
            return None
        if not reaches_every_leaf() or has_gradient_hooks(leaf):
            return None
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return None
        if not leaf.requires_grad or (leaf.is_cuda and raw_stream(leaf.get_device()) != 0):
            return None
        is_plain = type(total) is Tensor and total.layout == torch.strided and not total.requires_grad
        return total if is_plain and total.dtype is self.weight and total.is_contiguous() else None


class Weight(NamedTuple):
    matrix: Tensor  # in the dtype of the product: under autocast, a copy, unless FP8 makes one anyway
    bias: MaybeTensor
    training: Training
    adapters: tuple[lora.Adapter, ...] = ()
    folded: lora.Folded | None = None  # once `fold` has seen the input
    recipe: str | None = None  # of FP8
    quantized: Any = None  # float8.Operands, once `quantize` has seen the input

    @property
    def second_pair(self) -> tuple[Tensor, ...]:
        """The last arguments of its product."""
        return () if self.folded is None else (self.folded.low, self.folded.b)

    @property
    def float8_operands(self) -> tuple[Any, ...]:
        """The first arguments of its product in FP8."""
        return *self.quantized.input, *self.quantized.matrix, *float8.second_pair(self.second_pair)

    @property
    def keeps_input(self) -> bool:
        """Whether backward may want the input as it came. FP8 keeps a copy of its own."""
        return self.recipe is None or len(self.adapters) > 0


def fold(x: Tensor, *weights: Weight) -> Sequence[Weight]:
    """Runs the first half of their adapters. The weights have one shape."""
    if not weights[0].adapters and not weights[-1].adapters:
        return weights
    folded = lora.forward(x, [weight.adapters for weight in weights], weights[0].matrix.shape[0])
    return [Weight(*weight[:4], each, *weight[5:]) for weight, each in zip(weights, folded, strict=True)]


def quantize(x: Tensor, weights: Sequence[Weight], wanted: Wanted | None, scale: MaybeTensor = None) -> list[Weight]:
    """Casts those that are in FP8, and `x` once for them all. `scale` is its tensorwise one, if that is known."""
    weights = list(weights)
    for recipe in dict.fromkeys([weight.recipe for weight in weights if weight.recipe and not weight.quantized]):
        places = [place for place, weight in enumerate(weights) if weight.recipe == recipe]
        has_wgrads = [wanted is not None and weights[place].training.weight is not None for place in places]
        matrices, has_dgrad = [weights[place].matrix for place in places], bool(wanted and wanted.input)
        for place, each in zip(places, float8.forward(x, scale, matrices, recipe, has_dgrad, has_wgrads), strict=True):
            weights[place] = Weight(*weights[place][:6], each)
    return weights


def prepare(parameters: Parameters | Adapted, dtype: torch.dtype, matrix: MaybeTensor = None) -> Weight:
    """`matrix` is the weight, if it has been cast already."""
    weight, bias = parameters[:2]
    assert weight is not None
    leaf = weight if type(weight) is torch.nn.Parameter else None
    training = Training(trained_dtype(weight), trained_dtype(bias), dtype, leaf)
    if recipe := recipe_of(parameters):
        matrix, training.reads_input = weight, False
    matrix = to_dtype(weight, dtype) if matrix is None else matrix
    if type(parameters) is not Adapted:
        return Weight(matrix, bias, training, (), None, recipe)
    adapters = (lora.Adapter(*parameters[2:7]),)
    training.add(adapters)
    return Weight(matrix, bias, training, adapters, None, recipe)


def prepare_all(layers: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    """Casts in one launch. A layer that is None stays so."""
    weights = [layer[0] for layer in layers if layer is not None]
    is_one_launch = all([weight.dtype is not dtype and weight.is_contiguous() for weight in weights])
    is_one_launch = is_one_launch and not any(map(recipe_of, layers))
    matrices = iter(cast_each(weights, dtype) if is_one_launch else ())
    return [layer and prepare(layer, dtype, next(matrices, None)) for layer in layers]


def any_trained(layers: Sequence[Weight | None]) -> bool:
    return any([layer is not None and layer.training.is_trained for layer in layers])


def stacked_matrix(weights: Sequence[Any], dtype: torch.dtype) -> Tensor:
    return cat(list(weights), dtype)


def stack(layers: Sequence[Any], dtype: torch.dtype) -> Weight:
    """Layers that share an input, as one. They agree in their dtypes, and in having a bias.

    The first says for all whether they are in FP8.
    """
    weights, biases = [layer[0] for layer in layers], [layer[1] for layer in layers]
    bias = None if biases[0] is None else cat(biases, biases[0].dtype)
    dtypes = [next(filter(None, map(trained_dtype, tensors)), None) for tensors in (weights, biases)]
    training, adapters, first_row = Training(dtypes[0], dtypes[1], dtype), [], 0
    if recipe := recipe_of(layers[0]):
        training.reads_input = False
    for place, layer in enumerate(layers):
        if type(layer) is Adapted:
            adapters.append(lora.Adapter(*layer[2:7], place, first_row))
        first_row += weights[place].shape[0]
    if adapters:
        training.add(adapters, len(layers))
    return Weight(stacked_matrix(weights, dtype), bias, training, tuple(adapters), None, recipe)


def unstack(gradients: Parameters | Adapted, sizes: list[int]) -> list[Any]:
    """Those of a stack's adapters are apart already."""
    parts = [[None] * len(sizes) if total is None else total.split_with_sizes(sizes) for total in gradients[:2]]
    if type(gradients) is Adapted:
        return [Adapted(*layer) for layer in zip(*parts, gradients.a, gradients.b, strict=True)]
    return [Parameters(*pair) for pair in zip(*parts, strict=True)]
