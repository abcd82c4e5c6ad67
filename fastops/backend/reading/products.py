"""Brings the ways to write a product to "linear", "matmul" and "sdpa"."""

from typing import Any

from torch.fx import Node

from fastops.backend.graph import Graph
from fastops.backend.reading.simplify import simplifies
from fastops.backend.values import Leave, dtype, is_float, is_tensor, same, shape


@simplifies("linear", "conv", "conv_transpose")
def _autocast(graph: Graph, node: Any) -> Any:
    """Makes the input's cast a node. The weights are cast inside our layers, whose gradients then need no cast."""
    x, *rest = node.args
    return None if dtype(x) == dtype(node) else graph.call(graph.ops[node], graph.cast(x, dtype(node)), *rest)


def _is_weight(graph: Graph, node: Any) -> bool:
    while graph.match(node, "cast") or graph.is_view(node):
        node = node.all_input_nodes[0]
    return node.op in ("placeholder", "get_attr")


@simplifies("matmul", "addmm")
def _product_with_weight(graph: Graph, node: Any) -> Any:
    bias, x, matrix = node.args if graph.op(node) == "addmm" else (None, *node.args)
    is_layer = is_float(node) and len(shape(matrix)) == 2 and (bias is not None or _is_weight(graph, matrix))
    if not is_layer or (bias is not None and not same(shape(bias), shape(matrix)[1:])):
        return None
    return graph.call("linear", x, graph.call("permute", matrix, (1, 0)), bias)


@simplifies("add")
def _bias(graph: Graph, node: Any) -> Any:
    for product, bias in (node.args, node.args[::-1]):
        layer = graph.match(product, "linear")
        is_row = layer and is_tensor(bias) and same(shape(bias), shape(layer[1])[:-1]) and len(shape(bias)) == 1
        if is_row and layer[2] is None and len(product.users) == 1 and dtype(bias) == dtype(product):
            return graph.call("linear", *layer[:2], bias)
    return None


@simplifies("einsum")
def _einsum(graph: Graph, node: Any) -> Any:
    """Those that are one matrix product."""
    equation, *operands = node.args
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if len(operands) != 2 or not arrow or not is_float(node):
        return None
    left, right, result = map(_labels, (*inputs.split(","), output), (*operands, node))
    batch = [label for label in result if label in left and label in right]
    rows, columns = ([label for label in result if label in own and label not in batch] for own in (left, right))
    summed = [label for label in left if label not in result]
    orders = (batch + rows + summed, batch + summed + columns)
    is_product = len(summed) == len(columns) == 1 and (len(rows) == 1 or not batch)
    if not is_product or any(sorted(order) != sorted(own) for order, own in zip(orders, (left, right), strict=True)):
        return None
    if len(set(left)) < len(left) or len(set(right)) < len(right):
        return None
    factors = [
        graph.call("permute", operand, tuple(map(own.index, order)))
        for operand, own, order in zip(operands, (left, right), orders, strict=True)
    ]
    return graph.call("permute", graph.call("matmul", *factors), tuple(map((batch + rows + columns).index, result)))


def _labels(term: str, operand: Node) -> list[str]:
    """The dimensions of an ellipsis are numbered from its end, as they broadcast."""
    before, dots, after = term.partition("...")
    hidden = len(shape(operand)) - len(before) - len(after) if dots else 0
    return [*before, *map(str, range(hidden, 0, -1)), *after]


@simplifies("multi_head_attention")
def _multi_head_attention(graph: Graph, node: Any) -> Any:
    query, key, values, width, heads, weight, bias, bias_k, _, add_zero, dropout, *out = node.args[:13]
    training, padding, need_weights, mask, is_separate, *weights, _, _, _, is_causal = node.args[13:]
    used = [user for user in node.users if user.users]
    if bias_k is not None or add_zero or len(shape(query)) != 3:
        raise Leave("it adds keys of its own, or has no batch")
    if len(used) != 1 or graph.op(used[0]) != "item" or used[0].args[1] != 0:
        raise Leave("its weights are used")

    (length, batch, _), keys = shape(query), shape(key)[0]
    inputs = [graph.call("permute", x, (1, 0, 2)) for x in (query, key, values)]
    if query is key is values and not is_separate:
        parts = _thirds(graph, graph.call("linear", inputs[0], weight, bias), 2)
    else:
        layers = zip(
            inputs, weights if is_separate else _thirds(graph, weight, 0), _thirds(graph, bias, 0), strict=True
        )
        parts = [graph.call("linear", *layer) for layer in layers]
    by_head = [graph.reshaped(x, (*shape(x)[:2], heads, width // heads)) for x in parts]

    is_causal = is_causal and padding is None and not need_weights  # Otherwise it is only a hint.
    masks = [] if padding is None else [graph.reshaped(padding, (batch, 1, 1, keys))]
    if mask is not None and not is_causal:
        masks.append(mask if len(shape(mask)) == 2 else graph.reshaped(mask, (batch, heads, length, keys)))
    if not all(map(is_float, masks)):
        raise Leave("it has a boolean mask that no module has turned into a bias")
    total = graph.call("add", *masks) if len(masks) == 2 else next(iter(masks), None)
    operands = [graph.call("permute", x, (0, 2, 1, 3)) for x in by_head]
    mixed = graph.call("sdpa", *operands, total, dropout if training else 0.0, is_causal, None, False)
    rows = graph.reshaped(graph.call("permute", mixed, (0, 2, 1, 3)), (batch, length, width))
    unused = dict.fromkeys(node.users)
    return {**unused, used[0]: graph.call("permute", graph.call("linear", rows, *out), (1, 0, 2))}


def _thirds(graph: Graph, node: Any, dim: int) -> list[Any]:
    return [None] * 3 if node is None else graph.items(graph.call("split", node, "chunk", 3, dim))
