"""Activations, gates, arithmetic and dropout."""
