"""The narrow MLP, volume rendering and the sparse product."""
