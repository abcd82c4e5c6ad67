"""Attention that never stores its scores."""

from fastops.ops.attention.cache import append_to_cache_
from fastops.ops.attention.flash import flash_attention, packed_flash_attention
from fastops.ops.attention.sdpa import scaled_dot_product_attention

__all__ = ["append_to_cache_", "flash_attention", "packed_flash_attention", "scaled_dot_product_attention"]
