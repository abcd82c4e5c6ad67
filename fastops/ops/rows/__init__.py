"""Ops that work along rows: norms, softmax, reductions, embeddings and RoPE."""
