"""Remembers a model and the random generators, to put them back."""

from typing import Any

import torch
from torch import Tensor, nn

from fastops.checkpoint import generators
from fastops.ops.core.torch_internals import version_of
from fastops.optim.shards import local


class Snapshot:
    """Values wait in the host's memory, since the step may need all of the GPU's."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        # patch changes the modules' attributes and their configs, and a step may put new tensors in place of buffers.
        configs = [vars(module).get("config") for module in modules]
        owners = [*modules, *[config for config in configs if hasattr(config, "_attn_implementation")]]
        tables = [*map(vars, owners), *[module._buffers for module in modules]]
        self._tables: list[tuple[Any, dict[str, Any]]] = [
            (table, dict(table)) for table in tables if isinstance(table, dict)
        ]
        self._classes = [(module, type(module)) for module in modules]
        self._gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
        self._weights, self._buffers = (_copies(list(tensors)) for tensors in (model.parameters(), model.buffers()))
        self._versions = self._weight_versions()
        self._gpus = [torch.device("cuda", index) for index in _gpus_in_use(model)]
        self._generators = generators.capture(self._gpus)

    def _weight_versions(self) -> list[int]:
        return [0 if weight.is_inference() else version_of(weight) for weight, _ in self._weights]

    def rewind(self) -> None:
        """To the start of a step: as the model was found, but without gradients."""
        for module, cls in self._classes:
            if type(module) is not cls:
                module.__class__ = cls
        for table, contents in self._tables:
            table.clear()
            table.update(contents)
        for parameter, _ in self._gradients:
            parameter.grad = None
        _put_back(self._buffers)
        if self._versions != self._weight_versions():
            _put_back(self._weights)
            self._versions = self._weight_versions()
        generators.restore(self._generators, self._gpus)

    def restore(self) -> None:
        self.rewind()
        _put_back(self._weights)  # A write through .data leaves no trace in the version.
        for parameter, gradient in self._gradients:
            parameter.grad = gradient


def _gpus_in_use(model: nn.Module) -> list[int]:
    indices = {parameter.device.index for parameter in model.parameters() if parameter.is_cuda}
    return sorted(indices | ({torch.cuda.current_device()} if torch.cuda.is_initialized() else set()))


def _copies(tensors: list[Any]) -> list[tuple[Tensor, Tensor]]:
    return [(tensor, local(tensor.data).to("cpu", copy=True)) for tensor in tensors if not tensor.is_meta]


def _put_back(copies: list[tuple[Tensor, Tensor]]) -> None:
    """Only what has changed, since an expanded buffer cannot be written."""
    for tensor, copy in copies:
        present, value = local(tensor.data), copy.to(tensor.device)
        if present.shape != value.shape:
            tensor.data = value.clone()
        elif present.layout != torch.strided or not torch.equal(present, value):
            present.copy_(value)
