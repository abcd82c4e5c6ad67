"""The calls that transformers' experts interface makes around its two grouped products, as Dynamo records them.

They write in place, which hides them from the vocabulary. So they are followed forwards from the sort, one at a time:
each gives its result a role, and a tensor that has a role may be used in no way that `_STEPS` does not list.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fastops.backend.values import dtype, holds, is_float, is_tensor, name_of, same, shape, value

_PRODUCTS = ("_grouped_mm", "grouped_mm", "grouped_mm_fallback")
# In these roles the first product's result may go to the gate.
_PREACTIVATIONS = ("up", "up_with_bias", "masked_up")
_OUTPUTS = ("down", "down_with_bias", "masked_down")


class Step(NamedTuple):
    """An argument is a role, a tuple of roles, a constant, a test, or "?name" for an input of the whole layer."""

    role: str
    calls: tuple[str, ...]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any] = {}  # noqa: RUF012


def _is_size(expected: Callable[["SortedExperts"], Any]) -> Callable[["SortedExperts", Any], bool]:
    return lambda layer, given: isinstance(value(given), int | torch.SymInt) and holds(value(given) == expected(layer))


_EXPERTS, _LAST = _is_size(lambda layer: layer.experts), _is_size(lambda layer: layer.experts - 1)
_TOKENS, _K = _is_size(lambda layer: shape(layer.inputs["x"])[0]), _is_size(lambda layer: layer.k)
_SLOTS, _WIDTH = _is_size(lambda layer: layer.slots), _is_size(lambda layer: shape(layer.inputs["down"])[2])


def _setting(name: str, kind: Any) -> Callable[["SortedExperts", Any], bool]:
    def note(layer: "SortedExperts", given: Any) -> bool:
        is_new = isinstance(value(given), kind) and getattr(layer, name) is None
        if is_new:
            setattr(layer, name, value(given))
        return is_new

    return note


def _is_dtype(layer: "SortedExperts", given: Any) -> bool:
    """One of the weights' or the input's, so that the cast rounds no more than we do."""
    return any(given == dtype(layer.inputs[name]) for name in ("x", "up", "down") if name in layer.inputs)


def _is_any_dtype(layer: "SortedExperts", given: Any) -> bool:
    return isinstance(given, torch.dtype)


def _is_arange(layer: "SortedExperts", given: Any) -> bool:
    is_call = isinstance(given, Node) and name_of(given) == ("torch", "arange") and len(given.users) == 1
    return is_call and len(given.args) == 1 and _SLOTS(layer, given.args[0]) and dtype(given) == torch.int64


_ROWS, _IDS = ("rows", "masked_rows", "cast_rows"), ("experts", "clamped_experts")
_STEPS = [
    Step("experts", ("getitem",), ("sorted", 0)),
    Step("slots", ("getitem",), ("sorted", 1)),
    Step("tokens", ("floordiv",), ("slots", _setting("k", int | torch.SymInt))),
    Step("rows", ("getitem",), ("?x", "tokens")),
    Step("keys", ("float", "int"), ("experts",)),
    Step("counts", ("histc",), ("keys",), {"bins": _setting("experts", int | torch.SymInt), "min": 0, "max": _LAST}),
    Step("ends", ("cumsum",), ("counts",), {"dim": 0, "dtype": torch.int32}),
    # Remote experts.
    Step("is_remote", ("ge",), ("experts", _EXPERTS)),
    Step("remote_rows", ("unsqueeze",), ("is_remote", -1)),
    Step("clamped_experts", ("clamp_",), ("experts",), {"max": _LAST}),
    Step("masked_rows", ("masked_fill_",), ("rows", "remote_rows", 0.0)),
    Step("masked_up", ("masked_fill",), (_PREACTIVATIONS, "remote_rows", 0.0)),
    Step("masked_down", ("masked_fill",), (_OUTPUTS, "remote_rows", 0.0)),
    # The products.
    Step("cast_rows", ("to",), (("rows", "masked_rows"), _is_any_dtype)),
    Step("up", _PRODUCTS, (_ROWS, "?up"), {"offs": "ends"}),
    Step("up_biases", ("getitem",), ("?up_bias", _IDS)),
    Step("up_with_bias", ("add_",), ("up", "up_biases")),
    Step("down_biases", ("getitem",), ("?down_bias", _IDS)),
    Step("down", _PRODUCTS, ("gate", "?down"), {"offs": "ends"}),
    Step("down_with_bias", ("add_",), ("down", "down_biases")),
    # From transformers 5.27 on, the rows go back to their slots and are then weighted.
    Step("room", ("empty_like",), (_OUTPUTS,)),
    Step("unsorted", ("index_copy_",), ("room", 0, "slots", _OUTPUTS)),
    Step("by_token", ("view",), ("unsorted", _TOKENS, _K, _WIDTH)),
    Step("weighted_by_token", ("mul",), ("by_token", "?token_weights")),
    # Before, it was the other way round.
    Step("row_weights", ("getitem",), ("?slot_weights", "slots")),
    Step("weight_column", ("unsqueeze",), ("row_weights", -1)),
    Step("weighted_rows", ("mul",), (_OUTPUTS, "weight_column")),
    Step("room_for_rows", ("empty_like",), ("slots",)),
    Step("row_of_slot", ("setitem",), ("room_for_rows", "slots", _is_arange)),
    Step("weighted_slots", ("getitem",), ("weighted_rows", "row_of_slot")),
    Step("weighted_by_token", ("view",), ("weighted_slots", _TOKENS, _K, _WIDTH)),
    Step("sum", ("sum",), ("weighted_by_token",), {"dim": 1}),
    Step("result", ("to",), ("sum", _is_dtype)),
]


class SortedExperts:
    """One expert layer, if `is_whole`.

    Attributes:
        inputs: its tensors by name, and `readers` the first call that reads each.
        calls: all that is not the gate, by role.
        gate: the calls that depend on `preactivations`, the last of which is `hidden`.
    """

    inputs: dict[str, Node]

    def __init__(self, sort: Node) -> None:
        self.k: Any = None
        self.experts: Any = None
        self.inputs, self.readers = {"ids": sort.all_input_nodes[0]}, {"ids": sort}
        self.calls, self.roles = {"sorted": sort}, {sort: "sorted"}
        self.gate: list[Node] = []
        self.is_whole = len(sort.args) == 1 and not sort.kwargs and self._follow(sort.next) and self._has_shapes()

    @functools.cached_property
    def slots(self) -> Any:
        return value(self.inputs["ids"]).numel()

    @property
    def hidden(self) -> Node:
        return self.calls["down"].all_input_nodes[0]

    @property
    def preactivations(self) -> Node:
        """The node by which the gate names them."""
        return self.calls.get("masked_up") or self.calls["up"]

    def _follow(self, node: Node) -> bool:
        while "result" not in self.calls and node.op != "output":
            if any(source in self.roles for source in node.all_input_nodes) and not self._take(node):
                return False
            node = node.next
        if "result" not in self.calls:
            return False
        inside = {*self.calls.values(), *self.gate}
        return all(inside.issuperset(each.users) for each in inside - {self.calls["result"]})

    def _take(self, node: Node) -> bool:
        name = name_of(node)[1] or getattr(node.target, "__name__", "") * ("transformers" in str(node.target))
        for step in _STEPS:
            found: dict[str, Node] = {}
            if step.role not in self.calls and name in step.calls and self._fits(step, node, found):
                self.calls[step.role], self.roles[node] = node, step.role
                self.inputs |= found
                self.readers |= dict.fromkeys(found, node)
                if name.endswith("_") or name == "setitem":
                    self.roles[node.all_input_nodes[0]] = step.role
                # Once the gate has begun, its input must stay as it is.
                return not (self.gate and step.role in _PREACTIVATIONS)
        sources = [source for source in node.all_input_nodes if source in self.roles]
        if "up" not in self.calls or "down" in self.calls:
            return False
        self.gate.append(node)
        self.roles[node] = "gate"
        return all(self.roles[source] == "gate" or source is self.preactivations for source in sources)

    def _fits(self, step: Step, node: Node, found: dict[str, Node]) -> bool:
        keywords = {name: given for name, given in node.kwargs.items() if given is not None}
        if len(node.args) != len(step.arguments) or keywords.keys() != step.keywords.keys():
            return False
        pairs = [
            *zip(step.arguments, node.args, strict=True),
            *[(step.keywords[n], keywords[n]) for n in step.keywords],
        ]
        return all(self._is(expected, given, found) for expected, given in pairs)

    def _is(self, expected: Any, given: Any, found: dict[str, Node]) -> bool:
        role = self.roles.get(given) if isinstance(given, Node) else None
        if callable(expected):
            return role is None and expected(self, given)
        if isinstance(expected, str) and expected.startswith("?"):
            found[expected[1:]] = given
            return role is None and is_float(given)
        if isinstance(expected, str | tuple):
            return role is not None and role in ((expected,) if isinstance(expected, str) else expected)
        return type(given) is type(expected) and given == expected

    def _has_shapes(self) -> bool:
        """Nothing is broadcast, and each bias that was looked up is added."""
        x, up, down = [shape(self.inputs[name]) for name in ("x", "up", "down")]
        if (len(x), len(up), len(down)) != (2, 3, 3) or not is_tensor(self.inputs["ids"]):
            return False
        expected = {"ids": (x[0] * self.k,), "slot_weights": (self.slots,), "token_weights": (x[0], self.k, 1)}
        expected |= {"up": (self.experts, x[1], up[2]), "down": (self.experts, *down[1:])}
        expected |= {"up_bias": (self.experts, up[2]), "down_bias": (self.experts, down[2])}
        are_added = [(f"{n}_biases" in self.calls) == (f"{n}_with_bias" in self.calls) for n in ("up", "down")]
        is_cast = "cast_rows" not in self.calls or dtype(self.calls["cast_rows"]) == dtype(self.inputs["up"])
        shapes = [same(shape(node), expected[name]) for name, node in self.inputs.items() if name != "x"]
        return all(shapes) and all(are_added) and is_cast
