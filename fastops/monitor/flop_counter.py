"""Gives the ops' FLOPs to torch's FlopCounterMode."""

import importlib.util
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import fastops.functional  # noqa: F401  (defines the ops)
from fastops.ops.registry import OPERATORS, Operator

_MODULE = "torch.utils.flop_counter"


def _without_data(value: Any) -> Any:
    """Symbolic sizes become their current values, so that counting puts no guard on a compiled graph."""
    if isinstance(value, Tensor):
        sizes, strides = _without_data(list(value.shape)), _without_data(list(value.stride()))
        return torch.empty_strided(sizes, strides, dtype=value.dtype, device="meta")
    if isinstance(value, list | tuple):
        return [_without_data(item) for item in value]
    return value.node.hint or 0 if isinstance(value, torch.SymInt) else value


def _flops(module: ModuleType, operator: Operator, *arguments: Any, out_val: Any = None) -> int:
    if operator.cost.flops:
        return operator.cost.flops(*_without_data(arguments))
    # The mode does not look inside a composite, so a second one counts a dry run of its body.
    with module.FlopCounterMode(display=False) as inner:
        operator.body(*_without_data(arguments))
    return inner.get_total_flops()


def _register(module: ModuleType) -> None:
    for operator in OPERATORS.values():
        if operator.cost.flops or not operator.family:
            module.register_flop_formula(operator.op.overloadpacket, get_raw=True)(partial(_flops, module, operator))


class _RegisteringFinder:
    """Finds the module in the usual way, and registers the formulas once it has run."""

    is_searching = False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != _MODULE or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        assert spec and spec.loader
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            _register(module)

        spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def register_on_import() -> None:
    """Importing torch's module here would import Triton, and more than double the time that fastops adds to torch's."""
    if _MODULE in sys.modules:
        _register(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _RegisteringFinder())
