"""Finds the kernel sources. A family is a folder of csrc/ with a binding.cpp."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the sources inside the package; a checkout has them beside it.
CSRC = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"

_LOCAL_INCLUDE = re.compile(r'^#include "([^"]+)"', re.MULTILINE)


def include_dir() -> str:
    """The folder of the C++ headers, for building an op of your own on them."""
    return str(CSRC)


def families() -> list[str]:
    """The names that `build` and `load` accept."""
    return sorted(binding.parent.name for binding in CSRC.glob("*/binding.cpp"))


def translation_units(family: str) -> list[Path]:
    if family not in families():
        raise ValueError(f"unknown kernel family {family!r}; the families are {', '.join(families())}")
    return sorted(path for path in (CSRC / family).rglob("*") if path.suffix in (".cu", ".cpp"))


def texts_of(units: Iterable[Path], include_roots: Sequence[Path]) -> list[str]:
    """The units, and the headers that they reach."""
    texts: dict[Path, str] = {}
    pending = list(units)
    while pending:
        path = pending.pop()
        if path not in texts:
            texts[path] = path.read_text(encoding="utf-8")
            for name in _LOCAL_INCLUDE.findall(texts[path]):
                pending += [root / name for root in include_roots if (root / name).is_file()][:1]
    return list(texts.values())


def hash_of(texts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(sorted(texts)).encode()).hexdigest()[:16]


def digest(units: Iterable[Path], include_roots: Sequence[Path]) -> str:
    """By content, so that it is the same in every install."""
    return hash_of(texts_of(units, include_roots))


def family_digest(family: str) -> str:
    return digest(translation_units(family), [CSRC])
