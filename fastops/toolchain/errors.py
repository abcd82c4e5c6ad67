class BuildError(RuntimeError):
    """Kernels could not be built. The message starts with the cause."""
