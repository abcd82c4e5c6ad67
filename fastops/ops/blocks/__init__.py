"""Chains of layers, each one node of autograd. They run the layers' kernels for less of the host's time and memory."""
