"""Grouped products, and the mixture of experts that is made of them."""
