"""Dependencies point one way."""

import ast
import re
from pathlib import Path

import pytest

import fastops
from fastops.toolchain.sources import CSRC, families

PACKAGE = Path(fastops.__file__).parent
LAYERS = {"toolchain": 0, "ops": 1, "functional": 2, "nn": 3, "optim": 3, "data": 3, "models": 4, "cli": 4}
LAYERS |= {"checkpoint": 2, "monitor": 3, "patching": 4, "capture": 4}
LAYERS |= {"fusion": 2, "backend": 4, "comparison": 5}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom | ast.Import):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "fastops" and len(name) > 1)


def test_python_imports_point_downwards():
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if not part.startswith("__"):
            upward = {other for other in imported_parts(path) if other != part and LAYERS[other] >= LAYERS[part]}
            assert not upward, path


def test_private_names_of_torch_are_in_one_module():
    private = re.compile(r"(?<![\"\w])torch[\w.]*(\.| import )_[a-zA-Z]")
    assert [path.name for path in PACKAGE.rglob("*.py") if private.search(path.read_text())] == ["torch_internals.py"]


@pytest.mark.parametrize("folder", ["common", "binding", *families()])
def test_kernel_sources_keep_to_their_layer(folder):
    for path in filter(Path.is_file, (CSRC / folder).rglob("*")):
        text = path.read_text()
        included = set(re.findall(r'#include ["<](\w+)/', text))
        is_host_code = path.suffix in (".h", ".cpp") and folder != "common"
        foundations = ["common"] if folder in ("common", "binding") else ["common", "gemm"]
        foundations += ["norm"] if folder == "float8" else []
        assert included <= {*foundations, folder, *(["binding", "torch"] if is_host_code else [])}, path
        assert "torch" not in included or folder == "binding", path
        assert path.parent.name == "ptx" or not re.search(r"\basm\b|__CUDA_ARCH", text), path
        assert "<<<" not in text, path
