"""LayerNorm and RMSNorm over the last dimension, however they are written."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastops.patching.huggingface.reading.probe import ARITHMETIC, Trial, Unreadable, require, same
from fastops.patching.huggingface.reading.reader import SIZES, Reader, agreed
from fastops.patching.huggingface.reading.stand_in import Run, Subject

_OPERATIONS = ARITHMETIC | {"to", "pow", "square", "mean", "sqrt", "rsqrt", "layer_norm", "rms_norm"}
_HALVES = (torch.float16, torch.bfloat16)
# Of the input and of the weight.
_DTYPES = [(torch.float32,) * 2, *[pair for half in _HALVES for pair in ((half, half), (half, torch.float32))]]
_DTYPES += [(torch.float32, half) for half in _HALVES]


class Norm(NamedTuple):
    centered: bool
    eps: float
    has_weight: bool
    has_bias: bool
    adds_one: bool  # to the weight
    result: str = ""  # whose dtype it has: "input", "weight" or the "wider"

    def casting(self) -> str:  # No property, which torch 2.10 cannot trace on a named tuple.
        """A norm that casts back to the input's dtype does so last."""
        return "gemma" if self.adds_one else "torch" if self.result == "input" else "llama"

    def result_dtype(self, x: torch.dtype, weight: torch.dtype) -> torch.dtype:
        return x if self.result == "input" else weight if self.result == "weight" else torch.promote_types(x, weight)


def _value(form: Norm, x: Tensor, tensors: dict[str, Any]) -> Tensor:
    x = x - x.mean(-1, keepdim=True) if form.centered else x
    x = x * (x.square().mean(-1, keepdim=True) + form.eps).rsqrt()
    x = x * (tensors["weight"].value + form.adds_one) if form.has_weight else x
    return x + tensors["bias"].value if form.has_bias else x


def _try(subject: Subject, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> tuple[Norm, torch.dtype]:
    run = Run(subject, Trial(_OPERATIONS), dtypes[1])
    x = 1e-3 * run.trial.probe(*shape).value  # small, so that eps shows
    y, tensors = run(run.trial.wrap(x, dtypes[0])), run.tensors
    require(tensors.keys() <= {"weight", "bias"} and not run.trial.calls, "it has more than a weight and a bias")
    require(all(tensor.value.shape == shape[-1:] for tensor in tensors.values()), "its weight is no vector")
    choices = itertools.product((False, True), run.trial.numbers, (False, True))
    for centered, eps, adds_one in choices:
        form = Norm(centered, eps, "weight" in tensors, "bias" in tensors, adds_one)
        if (centered or not form.has_bias) and not (centered and adds_one) and same(y, _value(form, x, tensors)):
            return form, y.nominal
    raise Unreadable("it computes something else")


def _read(subject: Subject) -> Norm:
    weight, shape = subject.setting("weight"), subject.setting("normalized_shape")
    width = weight.value.shape[-1] if weight is not None else shape[-1] if shape else 8
    # Heads are normalised in four dimensions.
    shapes = itertools.cycle([(*SIZES[0], width), (*SIZES[1], 2, width), (SIZES[1][1], width)])
    forms, dtypes = zip(*[_try(subject, next(shapes), pair) for pair in _DTYPES], strict=True)
    for result in ("input", "wider", "weight"):
        form = agreed(list(forms))._replace(result=result)
        if list(dtypes) == [form.result_dtype(*pair) for pair in _DTYPES] and (form.has_weight or result == "input"):
            return form
    raise Unreadable("its result has another dtype")


norm_form = Reader("norm", _read)
