"""The arguments with which an attention module or a decoder layer is read."""

from typing import Any

from fastops.patching.huggingface.internals import CACHES, MASK, PASSED_DOWN, TABLES
from fastops.patching.huggingface.reading.probe import Opaque, require
from fastops.patching.huggingface.reading.stand_in import Subject


def keywords_for(subject: Subject, is_full: bool) -> dict[str, Any]:
    """All that a model may pass down, or only what it must. Any other argument keeps its default."""
    _, *parameters = subject.parameters
    named = {each.name: each for each in parameters if each.kind is not each.VAR_KEYWORD}
    require(MASK in named, "it takes no attention_mask")
    offered = {*PASSED_DOWN, *named} if len(named) < len(parameters) else set(named)
    given = {name for name in offered if name in (MASK, TABLES) or (is_full and name in (*PASSED_DOWN, *CACHES))}
    required = {name: None for name, each in named.items() if each.default is each.empty}
    return required | {name: Opaque(name) for name in given}


def forwarded(options: dict[str, Any]) -> frozenset[str]:
    """The arguments that went on to a callee, each under its own name."""
    names = {key: value.name for key, value in options.items() if type(value) is Opaque}
    require(all(key == name for key, name in names.items()), "it renames an argument")
    return frozenset(names)
