"""Tells the parameters that Muon suits, a model's hidden matrices and filters, from the rest."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from fastops.ops.core.checks import complaint

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
# Their weights may have two dimensions, but are no linear map.
_TABLES = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)


def _is_matrix(module: nn.Module, name: str, parameter: Tensor) -> bool:
    if isinstance(module, _CONVOLUTIONS):  # The filters of different groups read different channels.
        return name == "weight" and module.groups == 1
    return "weight" in name and parameter.dim() == 2 and not isinstance(module, _TABLES)


def _output_layers(model: nn.Module) -> list[nn.Module]:
    """Those that transformers names, or else the last layer with a matrix."""
    modules: list[Any] = list(model.modules())
    named = [module.get_output_embeddings() for module in modules if hasattr(type(module), "get_output_embeddings")]
    layers = [m for m in modules if any(_is_matrix(m, *item) for item in m.named_parameters(recurse=False))]
    return [layer for layer in named if layer is not None] or layers[-1:]


def split_parameters(op: str, model: nn.Module, excluded: Iterable[nn.Module | Tensor]) -> tuple[list[Tensor], ...]:
    """Muon's and AdamW's. A parameter that several modules share is Muon's only if it is hidden in all of them."""
    parameters = dict.fromkeys(model.parameters())
    rest: set[Tensor] = set()
    for item in [*excluded, *_output_layers(model)]:
        members = list(item.parameters()) if isinstance(item, nn.Module) else [item]
        if not all(isinstance(member, Tensor) and member in parameters for member in members):
            got = f"a {type(item).__name__} that is no part of the model"
            raise ValueError(complaint(op, "an item of exclude", got, "one of its modules or parameters"))
        rest.update(members)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            # A single row or column is a vector.
            if not _is_matrix(module, name, parameter) or len(parameter) in (0, 1, parameter.numel()):
                rest.add(parameter)
    return [p for p in parameters if p not in rest], [p for p in parameters if p in rest]
