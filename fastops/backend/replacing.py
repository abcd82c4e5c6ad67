"""Runs a rule on a node, and puts what it returns in the old nodes' place if that is safe."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.fx import Node

from fastops.backend.graph import Graph
from fastops.backend.values import Fault, Leave, is_tensor, same, value

# For each old node: its successor, or one for each of its users, or None if only its side effect is taken over.
Replacements = dict[Node, Any]
Rule = Callable[[Graph, Node], Node | Replacements | None]

_INHERITED = ("stack_trace", "nn_module_stack", "custom")


def attempt(graph: Graph, rule: Rule, node: Node, *, is_reported: bool = False) -> list[Node] | None:
    """Gives the new nodes and their users; or None, and then the graph is as it was."""
    graph.state, graph.made = graph.states[node], []
    try:
        result = rule(graph, node)
        replacements = {node: result} if isinstance(result, Node) else result or {}
        heirs = {old: new if isinstance(new, list) else [new] for old, new in replacements.items() if new is not None}
        if not all(_agree(value(old), value(new)) for old, news in heirs.items() for new in news):
            raise Leave("the replacement would differ in its shape, its dtype or its need of a gradient")
        places = _places(graph, replacements, heirs) if replacements else None
    except Leave as reason:
        places = None
        if is_reported:
            graph.why_left.setdefault(node, reason)
    except Exception as error:  # PyTorch can run the model, so it must compile.
        places, graph.why_left[node] = None, Fault(f"a rewrite failed with {error!r}, in {rule.__module__}")

    users = [] if places is None else _replace(graph, replacements, heirs, places)
    for made in reversed(graph.made):
        if not made.users and made not in graph.writers:
            graph.erase(made)
    return None if places is None else [each for each in (*graph.made, *users) if each in graph.ops]


def _agree(old: Any, new: Any) -> bool:
    if not (is_tensor(old) and is_tensor(new)):
        return False
    kinds = [(x.dtype, x.device, x.requires_grad) for x in (old, new)]
    return kinds[0] == kinds[1] and same(old.shape, new.shape)


def _dying_with(graph: Graph, nodes: Iterable[Node]) -> set[Node]:
    dying = set(nodes)
    pending = [source for node in dying for source in node.all_input_nodes]
    while pending:
        node = pending.pop()
        if node not in dying and graph.is_pure(node) and dying.issuperset(node.users):
            dying.add(node)
            pending += node.all_input_nodes
    return dying


def _views_of(graph: Graph, nodes: Iterable[Node]) -> list[Node]:
    users = {user for node in nodes for user in node.users}.difference(graph.made)
    views = [user for user in users if graph.op(user) and graph.is_view(user)]
    return sorted(views + _views_of(graph, views)) if views else []


def _places(graph: Graph, replacements: Replacements, heirs: dict[Node, list[Node]]) -> dict[Node, Node]:
    """Each new node goes before the last old one, or earlier if a call needs its result by then. A view can wait."""
    places = dict.fromkeys(graph.made, max(replacements))
    dying, views = _dying_with(graph, replacements), _views_of(graph, heirs)
    for old, news in heirs.items():
        users = {user for each in (old, *_views_of(graph, [old])) for user in each.users}.difference(dying, views)
        places |= {new: min([places[new], *users]) for new in news if new in places}
    for made in reversed(graph.made):
        places[made] = place = min([places[made], *[places[user] for user in made.users]])
        sources = [source for source in made.all_input_nodes if source not in places]
        writers = [graph.last_writer.get(key) for source in sources for key in graph.storages.get(source, ())]
        awaited = [node for node in (*sources, *writers) if node is not None and node not in replacements]
        if any(node >= place or node in views for node in awaited):
            raise Leave("a result is needed before all of its inputs are ready")
        if graph.states.get(place) != graph.state:
            raise Leave("a result is needed in another mode of autocast or autograd")
    return places


def _replace(
    graph: Graph, replacements: Replacements, heirs: dict[Node, list[Node]], places: dict[Node, Node]
) -> list[Node]:
    """Gives the old nodes' users."""
    users, views = [user for old in heirs for user in old.users], _views_of(graph, heirs)
    for made, place in places.items():
        made.meta |= {key: place.meta[key] for key in _INHERITED if key in place.meta}
        place.prepend(made)
    if graph.writers.intersection(replacements):
        graph.writers.update(graph.made)
    roots = [graph.root(news[0]) for news in heirs.values()]
    for (old, news), root in zip(heirs.items(), roots, strict=True):
        if root in places and roots.count(root) == 1:  # The boundary then need not copy it.
            graph.storages[root] = graph.storages.get(graph.root(old), frozenset())
        for turn, user in enumerate([user for user in old.users if user not in places]):
            user.replace_input_with(old, news[turn % len(news)])
    for view in views:
        if (latest := max(view.all_input_nodes)) > view:
            latest.append(view)
    for old in sorted(replacements, reverse=True):
        if not old.users:
            graph.erase(old)
    return users
