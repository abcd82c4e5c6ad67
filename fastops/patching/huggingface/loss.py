"""The forward of a causal language model, with the output layer and the loss as one op."""

import inspect
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutputWithCrossAttentions, CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from fastops import functional as F
from fastops import nn
from fastops.nn.fusable import has_hooks
from fastops.ops.core.dtypes import accumulator
from fastops.patching.huggingface.attention import NAME
from fastops.patching.huggingface.masks import no_padding
from fastops.patching.rule import Forward, only_runs, unusual_weights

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


def _has_stock_loss(model: Any) -> bool:
    is_replaced = getattr(model, "_loss_function", ForCausalLMLoss) is not ForCausalLMLoss
    return not is_replaced and model.loss_type in (None, "ForCausalLM")


def obstacle(model: Any) -> str | None:
    head = model.lm_head
    if type(head) not in (torch.nn.Linear, nn.Linear) or has_hooks(head) or unusual_weights(head):
        return "its lm_head is wrapped, hooked or quantised, so the loss cannot be fused"
    return None if _has_stock_loss(model) else "it has a loss function of its own"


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
        softcap=getattr(model.config, "final_logit_softcapping", None),
        workspace_bytes=_LOGITS_BYTES + 4 * head.out_features * head.in_features,
        out_dtype=accumulator(hidden.dtype),
    )
    return loss if count is None else loss / (count.to(loss.device) if isinstance(count, Tensor) else count)


def _is_plain_batch(model: Any, kwargs: dict[str, Any]) -> bool:
    """Whole rows of tokens for our attention, with neither padding nor packing."""
    given = [
        name
        for name in ("input_ids", "attention_mask", "position_ids", "past_key_values")
        if kwargs.get(name) is not None
    ]
    return given == ["input_ids"] and model.config._attn_implementation == NAME


@can_return_tuple
def _without_logits(model: Any, labels: Tensor, logits_to_keep: int | Tensor = 0, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and _is_plain_batch(model, kwargs):
        kwargs["attention_mask"] = no_padding(kwargs["input_ids"])
    outputs = dict(model.base_model(**kwargs, return_dict=True))
    hidden = outputs.pop("last_hidden_state")
    if isinstance(logits_to_keep, Tensor):
        hidden = hidden[:, logits_to_keep]
    elif logits_to_keep:
        hidden = hidden[:, -logits_to_keep:]
    result: Any = CausalLMOutputWithCrossAttentions if model.config.model_type == "gpt2" else CausalLMOutputWithPast
    logits = None if torch.compiler.is_exporting() else SkippedLogits()  # An exported program returns only tensors.
    return result(loss=_loss(model, hidden, labels, kwargs), logits=logits, **outputs)


def forward_for(stock: Any) -> Forward:
    _, *names = [p.name for p in inspect.signature(stock.forward).parameters.values() if p.kind != p.VAR_KEYWORD]

    def forward(self: Any, *args: Any, return_logits: bool | None = None, **kwargs: Any) -> Any:
        wants_logits = not self.training if return_logits is None else return_logits
        by_position = dict(zip(names, args, strict=False))
        has_labels = kwargs.get("labels", by_position.get("labels")) is not None
        if has_labels and not wants_logits and only_runs(self.lm_head, nn.Linear.forward) and _has_stock_loss(self):
            return _without_logits(self, **by_position, **kwargs)
        return stock.forward(self, *args, **kwargs)

    return forward
