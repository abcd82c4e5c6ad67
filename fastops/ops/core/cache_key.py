"""Keeps torch.compile's caches from serving a graph that another version of fastops made.

Their keys have the names of our ops, but not the fakes and the backward passes behind those names.
"""

import functools
from pathlib import Path

import torch

from fastops.toolchain.sources import hash_of


@functools.cache
def source_digest() -> str:
    """By content, since a checkout changes without a new version."""
    return hash_of(path.read_text(encoding="utf-8") for path in Path(__file__).parents[2].rglob("*.py"))


def tag_compile_caches() -> None:
    config, tag = torch.compiler.config, f"fastops-{source_digest()}"
    if tag not in config.cache_key_tag:
        config.cache_key_tag += tag
