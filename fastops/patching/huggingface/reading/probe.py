"""Random float64 tensors that allow only smooth operations, and refuse to show their values or sizes to a branch.

What a forward does to them is then one analytic function. Two such functions that agree at a random point are the same.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from fastops.ops.core.torch_internals import pytree, without_torch_function

MOVES = frozenset(
    {"view", "reshape", "transpose", "permute", "contiguous", "unsqueeze", "squeeze", "expand", "flatten", "unflatten"}
    | {"chunk", "split", "split_with_sizes", "unbind", "getitem", "cat", "concat", "stack", "repeat_interleave"}
    | {"clone", "to"}
)
ARITHMETIC = frozenset({"add", "radd", "sub", "rsub", "mul", "rmul", "div", "truediv", "rdiv", "neg"})
ACTIVATIONS = ("silu", "gelu", "relu")


class Unreadable(Exception):
    """The forward does something that no form has."""


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise Unreadable(reason)


def _refuse(self: Any, *_: Any) -> NoReturn:
    raise Unreadable(f"it depends on {self!r}")


class Opaque:
    """A value that a forward may only pass on."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name

    __bool__ = __eq__ = __ne__ = __getattr__ = __getitem__ = __hash__ = _refuse


class Extent(int):
    """A size that another call may have otherwise."""

    def __repr__(self) -> str:
        return "its input's size"

    def __eq__(self, other: object) -> bool:
        return (type(other) is Extent and int(self) == int(other)) or _refuse(self)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __mul__(self, other: Any) -> "Extent":
        return Extent(int(self) * other) if isinstance(other, int) else _refuse(self)

    __rmul__ = __mul__
    __bool__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mod__ = __floordiv__ = __truediv__ = __pow__ = _refuse


class Call(NamedTuple):
    """Of a layer by its name, of an activation as `F.name`, or of dropout by its rate."""

    callee: str | float
    input: "Probe"
    output: "Probe"


class Trial:
    """One run of a forward: the operations that it may use, and the calls that it made."""

    def __init__(self, operations: frozenset[str], *, has_gradients: bool = True) -> None:
        self.operations, self.has_gradients = operations, has_gradients
        self.calls: list[Call] = []
        self.numbers: list[float] = []  # that it computed with
        self._generator = torch.Generator().manual_seed(0)

    def probe(self, *shape: int, dtype: Any = None) -> "Probe":
        return self.wrap(torch.randn(shape, dtype=torch.float64, device="cpu", generator=self._generator), dtype)

    def wrap(self, value: Tensor, dtype: Any = None) -> "Probe":
        """`dtype` is what the forward is told. By default it may only cast to that."""
        probe = value.as_subclass(Probe)
        probe.value, probe.trial = value, self
        probe.nominal = Opaque("a dtype") if dtype is None else dtype
        return probe

    def call(self, callee: str | float, x: Any, width: int | None = None) -> "Probe":
        """Whatever is called gives fresh values, so nothing is assumed of it."""
        require(type(x) is Probe and x.nominal is not torch.float32, f"its {callee} is given something else")
        output = self.probe(*x.value.shape[:-1], width or x.value.shape[-1])
        self.calls.append(Call(callee, x, output))
        return output

    def source_of(self, x: Any) -> Call | None:
        return next((call for call in self.calls if call.output is x), None)

    def tail(self, result: Any, start: Callable[[Call], bool]) -> list[Call]:
        """The calls that lead to `result` with nothing between them, from the last one that `start` accepts."""
        call = self.source_of(result)
        require(call, "it computes on the result of its last layer")
        assert call
        return [call] if start(call) else [*self.tail(call.input, start), call]


def same(x: Any, expected: Tensor) -> bool:
    x = x.value if type(x) is Probe else x
    return isinstance(x, Tensor) and x.shape == expected.shape and torch.allclose(x, expected, 1e-11, 1e-13)


class Probe(Tensor):
    value: Tensor
    trial: Trial
    nominal: Any

    @property
    def dtype(self) -> Any:  # type: ignore[override]
        return self.nominal

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.value.device

    @property
    def shape(self) -> Any:  # type: ignore[override]
        *outer, last = self.value.shape
        return (*map(Extent, outer), last)

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return self.value.dim()

    def dim(self) -> int:
        return self.value.dim()

    def size(self, dim: int | None = None) -> Any:  # type: ignore[override]
        return self.shape if dim is None else self.shape[dim]

    def to(self, *args: Any, **kwargs: Any) -> "Probe":  # type: ignore[override]
        """Rounding to a dtype of the computation's is no difference."""
        require("to" in self.trial.operations, "it casts")
        dtypes = [each.nominal if type(each) is Probe else each for each in (*args, *kwargs.values())]
        dtypes = [each for each in dtypes if not isinstance(each, torch.device)]
        known = (
            (torch.float32, torch.bfloat16, torch.float16) if type(self.nominal) is torch.dtype else (torch.float32,)
        )
        require(all(type(each) is Opaque or each in known for each in dtypes), "it casts to a dtype of its own")
        return self.trial.wrap(self.value, dtypes[0] if dtypes else self.nominal)

    def float(self) -> "Probe":
        return self.to(torch.float32)

    type = type_as = to  # type: ignore[assignment]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            return _run(function, args, dict(kwargs or {}))


def _run(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    leaves = pytree.tree_leaves((args, kwargs))
    probes = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    require(all(type(probe) is Probe for probe in probes), "it makes a tensor of its own")
    name, trial = function.__name__.removeprefix("__").removesuffix("__"), probes[0].trial  # type: ignore[attr-defined]
    require(name in trial.operations, f"it runs {name}")
    require(torch.is_grad_enabled() or not trial.has_gradients, "it cuts a gradient")
    if name == "dropout":
        return trial.call(float(kwargs["p"]), args[0]) if kwargs["training"] and kwargs["p"] else args[0]
    if name in ACTIVATIONS:
        return trial.call(f"F.{name}{'_tanh' * (kwargs.get('approximate') == 'tanh')}", args[0])
    if name == "getitem":
        _check_bounds(args[0].value, args[1])
    trial.numbers += [leaf for leaf in leaves if type(leaf) is float]
    dtype = kwargs.pop("dtype", None)
    values, options = pytree.tree_map(_unwrapped, (args, kwargs))
    dtype = _promoted([probe.nominal for probe in probes]) if dtype is None else dtype  # type: ignore[attr-defined]
    return pytree.tree_map_only(Tensor, lambda value: trial.wrap(value, dtype), function(*values, **options))


def _unwrapped(leaf: Any) -> Any:
    return leaf.value if type(leaf) is Probe else int(leaf) if type(leaf) is Extent else leaf


def _promoted(dtypes: list[Any]) -> Any:
    return torch.float32 if any(dtype is torch.float32 for dtype in dtypes) else dtypes[0]


def _check_bounds(x: Tensor, index: Any) -> None:
    """A slice that takes all of a small probe could cut a real input."""
    parts = index if isinstance(index, tuple) else (index,)
    is_last = any(part is Ellipsis for part in parts) or sum(part is not None for part in parts) == x.dim()
    for part in parts[:-1] if is_last else parts:
        require(not isinstance(part, slice) or part == slice(None), "it slices more than its last dimension")
