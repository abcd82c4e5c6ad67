"""Follows autocast and autograd's mode through a graph, where calls without tensors switch them."""

import torch
from torch.fx import Node

from fastops.backend.graph import Graph, State
from fastops.backend.values import Leave, is_tensor, value

_HARMLESS = ("_log_api_usage_once", "_assert", "_check", "sym_", "_backend_from_string", "_set_sdp", "_sdpa_kernel")
_NUMBERS = (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat, torch.Size)


def present_state() -> State:
    """Dynamo calls a backend in the state in which the graph will start."""
    devices = ("cpu", "cuda")
    autocast = [(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)) for device in devices]
    return State(torch.is_grad_enabled(), tuple(autocast))


def _entering(
    state: State, device_type: str, dtype: torch.dtype | None = None, enabled: bool = True, *_: object
) -> State:
    autocast = [(each[0], dtype or each[1], enabled) if each[0] == device_type else each for each in state.autocast]
    return state._replace(autocast=tuple(autocast))


def follow_modes(graph: Graph) -> None:
    state, is_lost = graph.entry, False
    node: Node
    for node in graph.fx.nodes:
        graph.states[node] = state._replace(annotation=str(node.meta.get("custom") or ""))
        if is_lost:
            graph.why_left[node] = Leave("it follows a switch of autocast or autograd that is not understood")
        if not node.op.startswith("call") or is_tensor(node) or any(map(is_tensor, node.all_input_nodes)):
            continue
        name = getattr(node.target, "__name__", str(node.target))
        if name == "_set_grad_enabled":
            state = state._replace(grad=bool(node.args[0]))
        elif name == "_enter_autocast":
            state = _entering(state, *node.args)  # type: ignore[arg-type]
        elif name == "_exit_autocast":
            state = state._replace(autocast=graph.states[node.all_input_nodes[0]].autocast)
        elif not (isinstance(value(node), _NUMBERS) or name.startswith(_HARMLESS) or name == "getitem"):
            state = state._replace(epoch=state.epoch + 1)
            is_lost |= "autocast" in name or "inference" in name
