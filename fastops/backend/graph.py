"""A Dynamo graph as rewrites see it: what each node computes, and how to add one."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx import Node
from torch.fx.node import map_arg

from fastops.backend.sizes import Sizes
from fastops.backend.values import Leave, can_hold, dtype, same, shape, value
from fastops.backend.vocabulary import TARGETS, VIEWS
from fastops.ops.core.torch_internals import tracing_context

# A name from the vocabulary, or a function that a rewrite has put into the graph.
Op = str | Callable[..., Any]


class State(NamedTuple):
    """What a call's result depends on besides its arguments."""

    grad: bool
    autocast: tuple[tuple[str, torch.dtype, bool], ...]  # for each type of device: the dtype, and whether it is on
    epoch: int = 0  # counts changes of any other state
    annotation: str = ""  # such as the stream

    def autocasts(self, device: torch.device) -> bool:
        return any(is_on for kind, _, is_on in self.autocast if kind == device.type)


class Graph:
    """A node has an op only if it is a pure function of arguments that nothing overwrites later. So what a rewrite
    infers from ops is still true where it puts the replacement, and no fusion crosses a write.
    """

    def __init__(self, module: fx.GraphModule, state: State, inductor: bool, outer: "Graph | None" = None) -> None:
        self.module, self.fx, self.inductor, self.outer = module, module.graph, inductor, outer
        self.entry = self.state = state
        self.ops: dict[Node, Op] = {}
        self.why_left: dict[Node, Leave] = {}
        self.states: dict[Node, State] = {}
        self.storages: dict[Node, frozenset[object]] = {}  # as they were in the model's own graph
        self.writers: set[Node] = set()
        self.last_writer: dict[object, Node] = {}
        self.arguments: dict[Node, Node] = {}  # in a checkpointed region: each input's node in the outer graph
        self.sizes = Sizes(self.fx)
        self._fakes: Any = next(filter(None, [getattr(value(node), "fake_mode", None) for node in self.fx.nodes]), None)
        self.made: list[Node] = []  # by the rule that is running

    def op(self, node: Any) -> Op | None:
        """None for an input, a constant, a call that is not understood, or one in another mode than the rewrite's."""
        return self.ops.get(node) if isinstance(node, Node) and self.states.get(node) == self.state else None

    def match(self, node: Any, *ops: Op) -> Any:
        """Its arguments, if it is one of these ops."""
        return node.args if self.op(node) in ops else None

    def user(self, node: Any, *ops: Op) -> Any:
        """Its only user, if that is one of these ops."""
        user = next(iter(node.users)) if len(node.users) == 1 else None
        return user if self.op(user) in ops else None

    def uncast(self, node: Any, floor: torch.dtype) -> Any:
        """From before the casts that round no more than one to `floor` would."""
        while self.is_cast(node, floor):
            node = node.args[0]
        return node

    def unwidened(self, node: Any) -> Any:
        """From before the casts that lose nothing."""
        while self.op(node) == "cast" and self.is_cast(node, dtype(node.args[0])):
            node = node.args[0]
        return node

    def is_cast(self, node: Any, floor: torch.dtype) -> bool:
        return self.op(node) == "cast" and can_hold(dtype(node), floor) and dtype(node.args[0]).is_floating_point

    def definition(self, node: Any) -> tuple[Op | None, Any]:
        """Its op and arguments, in whatever mode and region it ran. Good for its value, but not for its gradient."""
        if not isinstance(node, Node):
            return None, ()
        if self.outer and node.graph is not self.fx:
            return self.outer.definition(node)
        return ("alias", (self.arguments[node],)) if node in self.arguments else (self.ops.get(node), node.args)

    def is_layer(self, node: Any) -> bool:
        """Whether it is a "linear" with a matrix for its weight, and a value for each of its rows if it has a bias."""
        _, weight, bias = self.match(node, "linear") or (None, None, None)
        return weight is not None and len(shape(weight)) == 2 and (not bias or same(shape(bias), shape(weight)[:1]))

    def scaled(self, node: Any) -> Any:
        """The tensor and the factor, if it is one times or over a constant."""
        match self.op(node), self.match(node, "mul", "div"):
            case ("mul", (Node() as x, int() | float() as factor) | (int() | float() as factor, Node() as x)):
                return x, factor
            case ("div", (Node() as x, int() | float() as divisor)) if divisor:
                return x, 1 / divisor
        return None

    def is_private(self, node: Node) -> bool:
        """Whether only one call uses its memory, under this name or another."""
        keys = self.storages.get(node, frozenset())
        inputs = self.fx.find_nodes(op="placeholder")
        return len(node.users) == 1 and node in inputs and sum(bool(keys & self.storages[each]) for each in inputs) == 1

    def is_input(self, node: Node) -> bool:
        """Or a view of one."""
        keys = self.storages.get(self.root(node), frozenset())
        return any(keys & self.storages[each] for each in self.fx.find_nodes(op="placeholder"))

    def is_view(self, node: Any) -> bool:
        op = self.ops.get(node)
        return op in VIEWS and (op != "item" or self.ops.get(node.args[0]) == "split")

    def root(self, node: Node) -> Node:
        """The node whose memory it may be a view of."""
        while self.is_view(node):
            node = node.all_input_nodes[0]
        return node

    def call(self, op: Op, *args: Any) -> Any:
        """Adds a call, and tries it on fake tensors. The arguments are nodes, constants, sizes, and lists of these."""
        target = TARGETS[op] if isinstance(op, str) else op
        args = self.sizes.as_nodes(args)
        try:
            result = self.evaluate(target, map_arg(args, value))
        except (TypeError, ValueError, RuntimeError, IndexError) as error:
            raise Leave(str(error).splitlines()[0]) from error
        with self.fx.inserting_before(self.fx.output_node()):
            node = self.fx.create_node("call_method" if isinstance(target, str) else "call_function", target, args)
        node.meta["example_value"], self.ops[node], self.states[node] = result, op, self.state
        self.made.append(node)
        return node

    def items(self, node: Node) -> list[Any]:
        return [self.call("item", node, place) for place in range(len(value(node)))]

    def reshaped(self, node: Any, sizes: Any) -> Any:
        return node if same(shape(node), sizes) else self.call("reshape", node, tuple(sizes))

    def cast(self, node: Any, to: torch.dtype) -> Any:
        return node if dtype(node) == to else self.call("cast", node, to)

    def evaluate(self, target: Any, values: Any) -> Any:
        with self._in_state():
            return getattr(values[0], target)(*values[1:]) if isinstance(target, str) else target(*values)

    @contextmanager
    def _in_state(self) -> Iterator[None]:
        with ExitStack() as stack:
            for context in (self._fakes, tracing_context(), torch.set_grad_enabled(self.state.grad)):
                stack.enter_context(context)
            for device, to, is_on in self.state.autocast:
                if is_on or torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, to, is_on, cache_enabled=False))
            yield

    def is_pure(self, node: Node) -> bool:
        return node in self.ops and node not in self.writers

    def erase(self, node: Node) -> None:
        """With all that only it needed."""
        pending = [node]
        while pending:
            node = pending.pop()
            if node in self.states:
                sources = node.all_input_nodes
                self.fx.erase_node(node)
                del self.states[node]
                self.ops.pop(node, None)
                pending += [source for source in sources if not source.users and self.is_pure(source)]
