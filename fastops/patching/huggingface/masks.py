"""Turns the mask that transformers asks for into options of flash_attention, without writing it out."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import prepare_padding_mask, sdpa_mask

_KEEPS_ALL = "_fastops_keeps_all"


class CausalMask(NamedTuple):
    """The options of the same names, beside `causal=True`."""

    window: int | None = None
    key_mask: Tensor | None = None
    key_lengths: Tensor | None = None
    cu_seqlens: Tensor | None = None

    @property
    def ndim(self) -> int:
        """generate hands a finished mask to the model, which leaves it alone if it is 4-D."""
        return 4


def boundaries(continues: Tensor) -> Tensor:
    """From [batch, length - 1]: whether each token but a row's first belongs with the one before. Waits for the GPU."""
    starts = torch.nn.functional.pad(~continues, (1, 0), value=True).flatten()
    return torch.cat([starts.nonzero().flatten(), starts.new_full((1,), starts.shape[0], dtype=torch.int64)])


def no_padding(tokens: Tensor) -> Tensor:
    """A mask that keeps every token. Given none, transformers waits for the GPU to look for packed sequences."""
    mask = torch.ones_like(tokens, dtype=torch.bool)
    vars(mask)[_KEEPS_ALL] = True
    return mask


def _is_causal_band(mask_function: Callable[..., Any], arguments: dict[str, Any]) -> bool:
    """Whether only a window and packing narrow the causal mask.

    A model's own overlay sets use_vmap, blocks that see ahead come as an or_mask, and chunks come with a local_size
    that is no window.
    """
    size = arguments.get("local_size")
    return (
        mask_function.__name__ in ("causal_mask_function", "and_mask")
        and not arguments.get("use_vmap")
        and "allow_is_bidirectional_skip" not in arguments
        and (size is None or size == getattr(arguments.get("config"), "sliding_window", None))
    )


def _is_capturing(device: torch.device) -> bool:
    return not torch.compiler.is_compiling() and device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def make_mask(**arguments: Any) -> CausalMask | Tensor | None:
    """A mask of any other shape is made as for torch's attention, and runs on our kernels as a dense one."""
    padding, function, device = arguments["attention_mask"], arguments["mask_function"], arguments["device"]
    if isinstance(padding, CausalMask):
        return padding
    if not _is_causal_band(function, arguments):
        return sdpa_mask(**arguments)

    batch, queries, keys = arguments["batch_size"], arguments["q_length"], arguments["kv_length"]
    first_key, window = arguments["kv_offset"], arguments.get("local_size")
    if not torch.compiler.is_compiling() and hasattr(padding, _KEEPS_ALL):
        padding = None
    if padding is not None:
        padded: Any = prepare_padding_mask(padding, keys, first_key)
        padding = padded[:, first_key : first_key + keys].expand(batch, keys)

    # A static cache is longer than what it holds, and may keep that count on the device.
    filled = arguments["q_offset"] + queries - first_key
    if isinstance(filled, Tensor):
        return CausalMask(window, padding, filled.expand(batch))
    is_unpacked = arguments["allow_is_causal_skip"]
    # A compiled decoding step keeps its lengths when the cache fills up, or it would be compiled again.
    if (queries == 1 and not is_unpacked) or filled != keys:
        return CausalMask(window, padding, torch.full((batch,), filled, device=device))

    if is_unpacked:
        return CausalMask(window, padding)
    # Packing is possible. A graph cannot count the sequences, whose number may differ between its replays.
    if queries != keys or _is_capturing(device):
        return sdpa_mask(**arguments)
    rows, tokens = torch.arange(batch, device=device)[:, None], torch.arange(1, queries, device=device)[None]
    continues = function(rows, rows.new_zeros(()), tokens, tokens - 1).expand(batch, queries - 1)
    return CausalMask(window, padding, cu_seqlens=boundaries(continues))
