"""Fused layers, each a forward and a backward on plain tensors. ops/core/layer.py says what such a pair looks like."""
