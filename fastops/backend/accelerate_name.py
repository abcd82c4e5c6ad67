"""accelerate, and so transformers' Trainer, takes only the backends in an enum of its own. This adds ours.

It has no way to register one, and importing it takes seconds. So if it is not loaded yet, that waits for its import.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_MODULE, _NAME = "accelerate.utils.dataclasses", "FASTOPS"


def _extend(module: ModuleType) -> None:
    backends: Any = getattr(module, "DynamoBackend", None)
    if backends is None or not issubclass(backends, str) or hasattr(backends, _NAME):
        return
    ours: Any = str.__new__(backends, _NAME)
    ours._name_ = ours._value_ = _NAME
    otherwise = backends._missing_
    backends._missing_ = lambda name: ours if name == _NAME else otherwise(name)
    setattr(backends, _NAME, ours)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                _extend(module)

            spec.loader.exec_module = exec_module
        return spec


def add() -> None:
    if _MODULE in sys.modules:
        _extend(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _Finder)
