"""The graphs inside a graph, such as those of activation checkpointing."""

import operator
from typing import Any

from torch import fx
from torch.fx import Node
from torch.utils.checkpoint import checkpoint

from fastops.ops.core.torch_internals import checkpoint_policy, is_higher_order


def bodies_of(module: fx.GraphModule, node: Node) -> list[fx.GraphModule]:
    attributes = [operator.attrgetter(str(arg.target))(module) for arg in node.all_input_nodes if arg.op == "get_attr"]
    return [each for each in attributes if isinstance(each, fx.GraphModule)]


def all_graphs(module: fx.GraphModule) -> list[fx.GraphModule]:
    return [each for each in module.modules() if isinstance(each, fx.GraphModule)]


def is_checkpoint(node: Any) -> bool:
    return is_higher_order(node.target) and node.target.name() == "tag_activation_checkpoint"


def checkpointed(body: fx.GraphModule, *args: Any) -> Any:
    """An input that the body writes comes in a tuple, since `checkpoint` refuses to recompute from a changed tensor."""

    def run(*args: Any) -> Any:
        return body.forward(*[arg[0] if isinstance(arg, tuple) else arg for arg in args])

    return checkpoint(run, *args, use_reentrant=False, **checkpoint_policy(body))


def checkpoint_eagerly(module: fx.GraphModule, written: dict[fx.GraphModule, set[int]]) -> None:
    """Dynamo's node only marks a region for a compiler. Run as it is, it saves no memory in older versions of torch,
    and in newer ones draws other random numbers when it recomputes. `written` has the inputs that each body writes.
    """
    for each in all_graphs(module):
        for node in filter(is_checkpoint, each.graph.nodes):
            (body,) = bodies_of(each, node)
            args = [(arg,) if place in written[body] else arg for place, arg in enumerate(node.args[1:])]
            node.target, node.args, node.kwargs = checkpointed, (node.args[0], *args), {}
        each.recompile()
