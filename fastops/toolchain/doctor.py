"""Reports what a build would use, and how to mend what is missing."""

import os
from collections.abc import Callable

import torch

from fastops.toolchain.cache import LIBRARY, cache_root, is_whole
from fastops.toolchain.errors import BuildError
from fastops.toolchain.recipe import Recipe, visible_capabilities
from fastops.toolchain.sources import families
from fastops.toolchain.toolkit import find_host_compiler, find_ninja, find_toolkit, torch_cuda_major


def _torch() -> str:
    torch_cuda_major()
    return f"{torch.__version__}, CUDA {torch.version.cuda}"


def _gpu() -> str:
    if not torch.cuda.is_available():
        raise BuildError(
            "none is visible, so ops run their plain PyTorch implementations. "
            "If this machine has one, check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    visible_capabilities()
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return "; ".join(f"{card.name} (compute capability {card.major}.{card.minor})" for card in cards)


def _nvcc() -> str:
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_available() else ()
    toolkit = find_toolkit([10 * major + minor for major, minor in map(torch.cuda.get_device_capability, gpus)])
    return f"CUDA {toolkit.version} in {toolkit.home}"


def _cache() -> str:
    root = cache_root()
    if torch.cuda.is_available():
        missing = [name for name in families() if not is_whole(Recipe.for_architectures(name, None).entry / LIBRARY)]
        if not missing:
            return f"{root}, every family is built"  # It may then be read-only.
        state = f"still to build: {', '.join(missing)}"
    else:
        state = f"holding {sum(map(is_whole, root.glob('*/' + LIBRARY)))} libraries"
    if damaged := [library.parent.name for library in sorted(root.glob("*/" + LIBRARY)) if not is_whole(library)]:
        state += f"; damaged, and built again when needed: {', '.join(damaged)}"
    nearest = next(folder for folder in (root, *root.parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise BuildError(f"{root} is not writable. Set FASTOPS_CACHE to a writable folder.")
    return f"{root}, {state}"


_CHECKS: dict[str, Callable[[], object]] = {
    "torch": _torch,
    "GPU": _gpu,
    "nvcc": _nvcc,
    "compiler": find_host_compiler,
    "ninja": find_ninja,
    "cache": _cache,
}


def report() -> bool:
    """Prints a line for each check, and returns whether kernels can be built and run here."""
    healthy = True
    for name, check in _CHECKS.items():
        try:
            print(f"ok       {name:<9}{check()}")
        except BuildError as error:
            print(f"MISSING  {name:<9}{error}")
            healthy = False
    return healthy
