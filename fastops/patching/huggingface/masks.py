"""Turns the mask that transformers asks for into options of flash_attention, without writing it out."""

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from fastops.patching.lazy import Lazy

_ARGUMENTS = frozenset(
    {"batch_size", "q_length", "kv_length", "q_offset", "kv_offset", "dtype", "device", "config", "attention_mask"}
    | {"mask_function", "local_size", "use_vmap", "allow_is_causal_skip", "allow_is_bidirectional_skip"}
)
_COMPILER_READS_CLOSURES = torch.__version__ >= "2.14"


class Request:
    """What transformers asked for, from which the stock mask can still be made."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments
        self._masks: dict[str, Any] = {}

    def stock_mask(self, implementation: str) -> Any:
        make = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[implementation]
        if torch.compiler.is_compiling():  # The compiler merges the layers' masks itself.
            return make(**self.arguments)
        if implementation not in self._masks:
            self._masks[implementation] = make(**self.arguments)
        return self._masks[implementation]


class Mask(Lazy):
    """The options of the same names. Without `causal`, the request is not understood."""

    ndim = 4  # generate hands a finished mask to the model, which leaves it alone if it is 4-D.

    def __init__(
        self,
        request: Request,
        causal: bool | None = None,
        window: Any = None,
        key_mask: Tensor | None = None,
        key_lengths: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        dense: Tensor | None = None,  # in place of the others, where they cannot express it
    ) -> None:
        self.request, self.causal, self.window, self.key_mask = request, causal, window, key_mask
        self.key_lengths, self.cu_seqlens, self.dense = key_lengths, cu_seqlens, dense
        self.exposed: Tensor | None = None  # what a model's code has got in its place, and may have changed

    def tensor(self) -> Any:
        """The additive mask of eager attention, which every model's code must take."""
        if self.exposed is None:
            skips = {name: False for name in self.request.arguments if name.endswith("_skip")}
            self.exposed = Request({**self.request.arguments, **skips}).stock_mask("eager")
        return self.exposed

    def stock(self, implementation: str) -> Any:
        return self.request.stock_mask(implementation) if self.exposed is None else self.exposed

    def dim(self) -> int:
        return 4

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """accelerate moves a layer's arguments to its device."""
        is_move = len(args) == 1 and isinstance(args[0], torch.device | str | int) and set(kwargs) <= {"non_blocking"}
        if self.exposed is not None or not is_move:
            return self.tensor().to(*args, **kwargs)
        tensors = (self.key_mask, self.key_lengths, self.cu_seqlens, self.dense)
        return Mask(self.request, self.causal, self.window, *[x if x is None else x.to(args[0]) for x in tensors])

    @property
    def shape(self) -> tuple[int, ...]:
        batch, queries, keys = [self.request.arguments[name] for name in ("batch_size", "q_length", "kv_length")]
        return batch, 1, queries, keys


def boundaries(continues: Tensor) -> Tensor:
    """From [batch, length - 1]: whether each token but a row's first belongs with the one before. Waits for the GPU."""
    starts = torch.nn.functional.pad(~continues, (1, 0), value=True).flatten()
    return torch.cat([starts.nonzero().flatten(), starts.new_full((1,), starts.shape[0], dtype=torch.int64)])


def no_padding(tokens: Tensor) -> Tensor:
    """A mask that keeps every token, and shows it by its strides: all its elements are one."""
    return torch.ones((), dtype=torch.bool, device=tokens.device).expand(tokens.shape)


def _conditions(function: Any) -> list[Any]:
    """What a mask function asks all of: "causal", "bidirectional", "packed", a window, or "unknown"."""
    if function is masking_utils.causal_mask_function:
        return ["causal"]
    name = function.__qualname__.partition(".<locals>.")[0] if function.__module__ == masking_utils.__name__ else None
    if function is masking_utils.bidirectional_mask_function:
        return ["bidirectional"]
    if name == "sliding_window_bidirectional_overlay":
        return [(function.__closure__[0].cell_contents,) * 2]
    if name == "and_masks":
        return [condition for part in function.__closure__[0].cell_contents for condition in _conditions(part)]
    if name == "remap_positions_for_packed_sequence":  # Within a sequence, distances stay as they are.
        return _conditions(function.__closure__[0].cell_contents)
    if name == "sliding_window_overlay":
        return [function.__closure__[0].cell_contents]
    return ["packed" if name == "packed_sequence_mask_function" else "unknown"]


def _causal_band(arguments: dict[str, Any]) -> tuple[bool, bool]:
    """Whether only a window of `local_size` and packing narrow the causal mask, and whether packing does."""
    function, size = arguments["mask_function"], arguments.get("local_size")
    if arguments.get("use_vmap") or arguments.get("allow_is_bidirectional_skip") is not None:
        return False, False
    if function is masking_utils.causal_mask_function:
        return size is None, False
    if torch.compiler.is_compiling() and not _COMPILER_READS_CLOSURES:
        # Any overlay forbids the skip, and chunks come with a size that is no window.
        is_window = size is not None and size == getattr(arguments["config"], "sliding_window", None)
        return is_window and arguments["allow_is_causal_skip"], False
    conditions = _conditions(function)
    rest = [condition for condition in conditions if condition != "packed"]
    return rest == (["causal"] if size is None else [size, "causal"]), len(rest) < len(conditions)


def _window_on_both_sides(arguments: dict[str, Any]) -> Any:
    if arguments.get("use_vmap") or (torch.compiler.is_compiling() and not _COMPILER_READS_CLOSURES):
        return None
    window, *rest = _conditions(arguments["mask_function"])
    is_square = arguments["q_length"] == arguments["kv_length"] and isinstance(arguments["q_offset"], int)
    is_aligned = is_square and arguments["q_offset"] == arguments["kv_offset"]
    return window if isinstance(window, tuple) and rest == ["bidirectional"] and is_aligned else None


def is_capturing(device: torch.device) -> bool:
    return not torch.compiler.is_compiling() and device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _key_mask(arguments: dict[str, Any]) -> Tensor | None:
    padding, keys, first_key = arguments["attention_mask"], arguments["kv_length"], arguments["kv_offset"]
    if padding is None or (padding.stride() == (0, 0) and padding.shape[1] >= first_key + keys):
        return None
    padded: Any = masking_utils.prepare_padding_mask(padding, keys, first_key)
    return padded[:, first_key : first_key + keys].expand(arguments["batch_size"], keys)


def _dense(request: Request) -> Mask:
    arguments = {**request.arguments, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return Mask(
        request, "allow_is_bidirectional_skip" not in request.arguments, dense=masking_utils.sdpa_mask(**arguments)
    )


def make_mask(**arguments: Any) -> Mask:
    if isinstance(arguments.get("attention_mask"), Mask):
        return arguments["attention_mask"]
    if isinstance(arguments.get("q_offset"), Tensor):  # A static cache counts on in it, from the first layer.
        arguments["q_offset"] = arguments["q_offset"].clone()
    request = Request(arguments)
    if any([name not in _ARGUMENTS for name in arguments]):
        return Mask(request)
    function, device = arguments["mask_function"], arguments["device"]
    if function is masking_utils.bidirectional_mask_function:
        return Mask(request, False, None, _key_mask(arguments))
    if window := _window_on_both_sides(arguments):
        return Mask(request, False, window, _key_mask(arguments))
    is_band, is_packed = _causal_band(arguments)
    if not is_band:
        return _dense(request)

    batch, queries, keys = arguments["batch_size"], arguments["q_length"], arguments["kv_length"]
    band = (request, True, arguments.get("local_size"), _key_mask(arguments))
    if is_packed:
        # A graph cannot count the sequences, whose number may differ between its replays.
        if queries != keys or is_capturing(device):
            return _dense(request)
        rows, tokens = torch.arange(batch, device=device)[:, None], torch.arange(1, queries, device=device)[None]
        continues = function(rows, rows.new_zeros(()), tokens, tokens - 1).expand(batch, queries - 1)
        return Mask(*band, None, boundaries(continues))

    # A static cache is longer than what it holds, and may keep that count on the device.
    filled = arguments["q_offset"] + queries - arguments["kv_offset"]
    if isinstance(filled, Tensor):
        return Mask(*band, filled.expand(batch))
    # A compiled decoding step keeps its lengths when the cache fills up, or it would be compiled again.
    if (queries == 1 and not arguments["allow_is_causal_skip"]) or filled != keys:
        return Mask(*band, torch.full((batch,), filled, device=device))
    return Mask(*band)
