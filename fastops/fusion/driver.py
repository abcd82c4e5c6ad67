"""Loads and launches generated kernels, through the CUDA driver."""

import ctypes
import functools
from typing import Any

import torch

from fastops.fusion.compiler import cubin
from fastops.fusion.source import KERNEL_NAME, THREADS
from fastops.ops.core.torch_internals import raw_stream
from fastops.toolchain import BuildError


class Gpu:
    """One device, in the primary context that torch uses too.

    That context is pushed around each call. Another device may be current, and a thread that has only drawn on torch's
    caching allocator, as autograd's may, has no context at all.
    """

    def __init__(self, index: int) -> None:
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise BuildError(
                "fastops.fuse needs the package cuda-bindings, which CUDA builds of torch bring"
            ) from error
        major, minor = torch.cuda.get_device_capability(index)
        self._api, self._index, self._capability = driver, index, 10 * major + minor
        self._context = self._call("cuDevicePrimaryCtxRetain", self._call("cuDeviceGet", index))
        self._kernels: dict[str, Any] = {}  # Never unloaded, since a captured graph may refer to them.

    def launch(self, source: str, blocks: int, arguments: bytes) -> None:
        """On the current stream. The driver copies `arguments`, the kernel's one parameter, before it returns."""
        parameters = ctypes.c_char_p(arguments)  # an array of one pointer
        stream = self._api.CUstream(raw_stream(self._index))
        self._call("cuCtxPushCurrent", self._context)
        try:
            if source not in self._kernels:
                self._kernels[source] = self._load(source)
            grid, block = (blocks, 1, 1), (THREADS, 1, 1)
            self._call(
                "cuLaunchKernel", self._kernels[source], *grid, *block, 0, stream, ctypes.addressof(parameters), 0
            )
        finally:
            self._api.cuCtxPopCurrent()

    def _load(self, source: str) -> Any:
        path = cubin(source, self._capability)
        image = path.read_bytes()
        # Loading is no work for a stream, so it may go on while a graph is being captured.
        relaxed = self._api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        mode = self._call("cuThreadExchangeStreamCaptureMode", relaxed)
        try:
            return self._call("cuModuleGetFunction", self._call("cuModuleLoadData", image), KERNEL_NAME.encode())
        except RuntimeError as error:
            raise RuntimeError(f"{error}, on {path}. If that file is damaged, delete it.") from None
        finally:
            self._call("cuThreadExchangeStreamCaptureMode", mode)

    def _call(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self._api, name)(*arguments)
        if status != 0:
            raise RuntimeError(f"fastops.fuse: {name} failed with {status.name}")
        return results[0] if results else None


gpu = functools.cache(Gpu)
