"""Notes the work of each kernel that Python calls."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import compiler

from fastops.ops.core.cost import Work
from fastops.ops.core.registry import Operator


@contextmanager
def recorded_work() -> Iterator[dict[str, list[Work]]]:
    """By op, from every thread. The method is swapped only meanwhile, so that other calls pay nothing for it."""
    calls: dict[str, list[Work]] = defaultdict(list)
    dispatch = Operator.run

    def recording(operator: Operator, *arguments: Any) -> Any:
        results = dispatch(operator, *arguments)
        if operator.family and not compiler.is_compiling():
            calls[operator.name].append(operator.cost.of_call(arguments, results))
        return results

    Operator.run = recording  # type: ignore[method-assign,assignment]
    try:
        yield calls
    finally:
        Operator.run = dispatch  # type: ignore[method-assign]
