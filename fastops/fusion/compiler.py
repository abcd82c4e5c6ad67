"""From CUDA C to a cubin, by NVRTC, through the build cache."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import torch

from fastops.toolchain import BuildError, cache

INCLUDE = Path(__file__).with_name("include")
_OLDEST_CAPABILITY = 75


@functools.cache
def _headers() -> dict[bytes, bytes]:
    return {path.name.encode(): path.read_bytes() for path in sorted(INCLUDE.glob("*.cuh"))}


def cubin(source: str, capability: int) -> Path:
    """Compiles the source, unless it is cached. A hit does not load NVRTC."""
    if capability < _OLDEST_CAPABILITY:
        raise BuildError(f"this GPU has compute capability {capability / 10}; fastops needs 7.5 or later")
    options = [f"--gpu-architecture=sm_{capability}".encode(), b"--std=c++17"]
    key = hashlib.sha256(b"\0".join([source.encode(), *_headers().values(), *options])).hexdigest()[:24]

    def make(scratch: Path, log: Path) -> Path:
        log.with_name("kernel.cu").write_text(source)
        (scratch / "kernel.cubin").write_bytes(_compile(source, options, log))
        return scratch / "kernel.cubin"

    entry = cache.cache_root() / "fused" / f"sm{capability}-cu{torch.version.cuda}-{key}"
    return cache.get_or_make(entry, make, "kernel.cubin")


def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # The first call loads the library.
    except (ImportError, RuntimeError, OSError) as error:
        raise BuildError(
            f"NVRTC could not be loaded: {error}\n"
            "fastops.fuse needs the packages cuda-bindings and nvidia-cuda-nvrtc, which CUDA builds of torch bring."
        ) from error
    return nvrtc


def _checked(status: Any, value: Any = None) -> Any:
    if status != 0:
        raise BuildError(f"NVRTC failed with {status.name}")
    return value


def _compile(source: str, options: list[bytes], log: Path) -> bytes:
    nvrtc, headers = _nvrtc(), _headers()
    program = _checked(
        *nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(headers), list(headers.values()), list(headers))
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != 0:
            # The bindings fill the bytes that they are given.
            text = bytes(_checked(*nvrtc.nvrtcGetProgramLogSize(program)))
            _checked(*nvrtc.nvrtcGetProgramLog(program, text))
            message = text.rstrip(b"\0").decode(errors="replace")
            log.write_text(message)
            raise BuildError(f"{message.strip() or status.name}\nThe source and the log are in {log.parent}")
        image = bytes(_checked(*nvrtc.nvrtcGetCUBINSize(program)))
        _checked(*nvrtc.nvrtcGetCUBIN(program, image))
        return image
    finally:
        nvrtc.nvrtcDestroyProgram(program)
