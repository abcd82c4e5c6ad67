"""The forward of a causal language model, with the output layer and the loss as one op."""

import sys
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutputWithCrossAttentions, CausalLMOutputWithPast

from fastops import functional as F
from fastops import nn
from fastops.nn.fusable import unusual_weights, why_not_fused
from fastops.ops.core.dtypes import accumulator
from fastops.patching.gate import stock_of
from fastops.patching.proof import Proof
from fastops.patching.rule import Forward

STOCK_LOSS_NAME, STOCK_LOSS = "transformers.loss.loss_utils.ForCausalLMLoss", Proof(ForCausalLMLoss)
_IS_LOSS_KNOWN = STOCK_LOSS.is_known_as(STOCK_LOSS_NAME)
# The loss runs when the activations are at their peak, so its chunks of logits are smaller than the op's default.
_LOGITS_BYTES = 512 << 20


class LogitsWereSkipped(AttributeError):
    """An AttributeError, so that a library which asks `hasattr(output, "dtype")` just moves on."""


class SkippedLogits:
    """Stands where the logits would be, and explains itself when used."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise LogitsWereSkipped(
            "fastops.patch: a training step with labels computes its loss without the logits. To have them, call the"
            ' model with return_logits=True, or in eval mode, or patch it with skip=["loss"]'
        )

    __getattr__ = __getitem__ = __len__ = __array__ = __neg__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __pow__ = __matmul__ = _refuse

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        cls()._refuse()

    def __repr__(self) -> str:
        return "<logits skipped by fastops.patch>"


def _other_loss(model: Any) -> str | None:
    function = model.__dict__.get("_loss_function", LOSS_MAPPING.get(model.loss_type, LOSS_MAPPING["ForCausalLM"]))
    if function is not ForCausalLMLoss or "_loss_function" in model._modules:
        return "it has a loss function of its own"
    is_stock = _IS_LOSS_KNOWN and STOCK_LOSS.holds()
    return None if is_stock else "transformers' loss, or a function that this calls, is not the code that we know"


def first_obstacle(model: Any) -> str | None:
    head = model.lm_head
    if type(head) not in (torch.nn.Linear, nn.Linear) or unusual_weights(head, allow_dtensors=True):
        return "its lm_head is wrapped or quantised, so the loss cannot be fused"
    return _other_loss(model)


def parts(model: Any) -> str | None:
    return why_not_fused(model, [(model.lm_head, nn.Linear)]) or _other_loss(model)


def _loss(model: Any, hidden: Tensor, labels: Tensor, kwargs: dict[str, Any]) -> Tensor:
    ignored, targets = kwargs.get("ignore_index", -100), kwargs.get("shift_labels")
    count, head = kwargs.get("num_items_in_batch"), model.lm_head
    if targets is None:
        targets = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignored)
    loss = F.linear_cross_entropy(
        hidden.flatten(0, -2),
        head.weight,
        targets.flatten().to(hidden.device),
        linear_bias=head.bias,
        reduction="mean" if count is None else "sum",
        ignore_index=ignored,
        softcap=model.config.final_logit_softcapping
        if "final_logit_softcapping" in stock_of(model).proof.names
        else None,
        workspace_bytes=_LOGITS_BYTES + 4 * head.out_features * head.in_features,
        out_dtype=accumulator(hidden.dtype),
    )
    return loss if count is None else loss / (count.to(loss.device) if isinstance(count, Tensor) else count)


def _kept(model: Any, hidden: Tensor, logits_to_keep: int | Tensor) -> Tensor:
    stock = stock_of(model)
    if isinstance(logits_to_keep, int) and logits_to_keep == 0:
        return hidden
    if "slice_logits_to_keep" in stock.proof.names:
        return sys.modules[stock.cls.__module__].slice_logits_to_keep(hidden, logits_to_keep)
    return hidden[:, -logits_to_keep:] if isinstance(logits_to_keep, int) else hidden[:, logits_to_keep]


def language_model(self: Any, *args: Any, return_logits: bool | None = None, **kwargs: Any) -> Any:
    stock = stock_of(self)
    arguments = {**stock.defaults, **dict(zip(stock.defaults, args, strict=False)), **kwargs}
    labels, logits_to_keep = arguments.pop("labels"), arguments.pop("logits_to_keep")
    if labels is None or (not self.training if return_logits is None else return_logits):
        return stock.core(self, *args, **kwargs)
    if "transformer" in stock.proof.names:  # GPT-2
        result: Any = CausalLMOutputWithCrossAttentions
        outputs = dict(self.transformer(arguments.pop("input_ids"), **arguments))
    else:
        result, outputs = CausalLMOutputWithPast, dict(self.model(**arguments))
    hidden = _kept(self, outputs.pop("last_hidden_state"), logits_to_keep)
    logits = None if torch.compiler.is_exporting() else SkippedLogits()  # An exported program returns only tensors.
    return result(loss=_loss(self, hidden, labels, kwargs), logits=logits, **outputs)


def hand_back(stock: Forward, model: Any, /, *args: Any, return_logits: bool | None = None, **kwargs: Any) -> Any:
    return stock(model, *args, **kwargs)
