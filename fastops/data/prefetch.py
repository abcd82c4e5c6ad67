"""Overlaps a loader's copies to the GPU with the step before."""

import copy
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor

from fastops.ops.core.torch_internals import pytree


def _map_tensors(function: Callable[[Tensor], Tensor], batch: Any) -> Any:
    def visit(leaf: Any) -> Any:
        if isinstance(leaf, MutableMapping):  # not a plain dict: a tokenizer's result, say
            leaf = copy.copy(leaf)
            leaf.update(_map_tensors(function, dict(leaf)))
        return function(leaf) if isinstance(leaf, Tensor) else leaf

    return pytree.tree_map(visit, batch)


class Prefetcher:
    """Gives the batches of `loader` on `device`, and copies each on a side stream while the one before it is in use.

    A batch is a tensor, or tuples, lists and mappings of them; anything else in it passes through.
    """

    def __init__(self, loader: Iterable[Any], device: torch.device | str = "cuda") -> None:
        self.loader, self.device = loader, torch.device(device)
        self._stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        in_flight = []
        try:
            for batch in self.loader:
                in_flight.append(self._send(batch))
                if len(in_flight) == 2:
                    yield self._receive(*in_flight.pop(0))
        except Exception:
            yield from (self._receive(*sent) for sent in in_flight)  # A loader's error comes after its good batches.
            raise
        yield from (self._receive(*sent) for sent in in_flight)

    def _send(self, batch: Any) -> tuple[Any, torch.cuda.Event | None]:
        if self._stream is None:
            return _map_tensors(lambda tensor: tensor.to(self.device), batch), None

        def start_copy(tensor: Tensor) -> Tensor:
            if not tensor.is_cpu or tensor.layout != torch.strided:
                return tensor.to(self.device)
            # A copy from pageable memory would hold up the host.
            pinned = tensor if tensor.is_pinned() else torch.empty_like(tensor, pin_memory=True).copy_(tensor)
            with torch.cuda.stream(self._stream):
                return pinned.to(self.device, non_blocking=True)

        return _map_tensors(start_copy, batch), self._stream.record_event()

    def _receive(self, batch: Any, copied: torch.cuda.Event | None) -> Any:
        if copied is None:
            return batch
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(copied)

        def hand_over(tensor: Tensor) -> Tensor:
            if tensor.layout == torch.strided:
                tensor.record_stream(stream)  # Or the side stream could reuse its memory while this one reads it.
            return tensor

        return _map_tensors(hand_over, batch)
