"""The losses, and the output layer that is fused with one."""
