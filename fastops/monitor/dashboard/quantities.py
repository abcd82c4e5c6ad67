"""What there is to chart, and in which order."""

from collections.abc import Sequence
from typing import NamedTuple

from fastops.monitor.history import History
from fastops.monitor.series import Series

GIB = 2**30
_BEFORE_BUILT_IN = 4  # one row of a wide page


class Quantity(NamedTuple):
    name: str
    title: str
    unit: str = ""
    scale: float = 1.0
    is_gauge: bool = False
    from_zero: bool = False

    def series(self, history: History) -> Series | None:
        series = (history.gauges if self.is_gauge else history.values).get(self.name)
        return series if series and series.steps else None


def quantities(histories: Sequence[History]) -> list[Quantity]:
    """Those that some run has. The losses lead, and however many others there are, the built-in ones are near."""
    units = " or ".join(dict.fromkeys(history.unit for history in histories if history.has_started))
    built_in = [
        Quantity("learning_rate", "learning rate", from_zero=True),
        Quantity("throughput", "throughput", f"{units}/s", from_zero=True),
        Quantity("step_seconds", "step time", "ms", 1e3, from_zero=True),
        Quantity("utilization", "GPU utilization", "%", is_gauge=True, from_zero=True),
        Quantity("peak_memory", "peak memory", "GiB", 1 / GIB, is_gauge=True, from_zero=True),
        Quantity("power", "GPU power", "W", is_gauge=True, from_zero=True),
        Quantity("temperature", "GPU temperature", "°C", is_gauge=True),
    ]
    names = {name for history in histories for name, series in history.values.items() if series.steps}
    names -= {quantity.name for quantity in built_in if not quantity.is_gauge}
    own = [Quantity(name, name) for name in sorted(names, key=lambda name: (name != "loss", "loss" not in name, name))]
    logged = [quantity for quantity in built_in if any(quantity.series(history) for history in histories)]
    return own[:_BEFORE_BUILT_IN] + logged + own[_BEFORE_BUILT_IN:]
