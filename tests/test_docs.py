"""The manual says what the code does."""

import re
from pathlib import Path

import pytest
import torch

import fastops
from fastops import functional as F
from fastops.ops.core.registry import Operator
from fastops.toolchain import sources
from tests.cases import CASES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def run_snippets(page, **names):
    for snippet in re.findall(r"```python\n(.*?)```", read(page), re.DOTALL):
        exec(snippet, names)
    return names


def table(page, heading):
    """For each row under the heading, the names in each cell."""
    section = read(page).split(f"\n## {heading}\n")[1].split("\n## ")[0]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("| `")]
    return [[re.findall(r"`([^`]+)`", cell) for cell in row] for row in rows]


def test_the_readme_s_patch_trains_a_model(device):
    if "fastops" not in torch.compiler.list_backends():  # A checkout that is not installed has no entry point.
        torch._dynamo.register_backend(fastops.backend.compile_graph, "fastops")
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()).to(device)
    optimizer, before = run_snippets("README.md", model=model)["optimizer"], model[0].weight.clone()
    output = model(torch.randn(4, 8, device=device))
    output.sum().backward()
    optimizer.step()
    assert "Fastops" in output.grad_fn.name() and not torch.equal(model[0].weight, before)


def test_the_quick_start_runs(device, monkeypatch, capsys):
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    names = run_snippets("docs/quick-start.md")
    assert names["x"].grad.device.type == device and names["losses"][-1] < names["losses"][0] / 4
    assert "To be, or not to be" in capsys.readouterr().out
    assert names["report"].replaced and not names["report"].left


@pytest.mark.cpu
def test_the_experts_page_runs():
    names = run_snippets("docs/moe.md")
    assert names["y"].shape == names["z"].shape == names["x"].shape and names["balancing_loss"].requires_grad


def test_the_api_page_names_everything_public():
    page = read("docs/api.md")
    modules = (fastops.functional, fastops.nn, fastops.optim, fastops.models, fastops.data, fastops.patching)
    modules += (fastops.monitor, fastops.checkpoint, fastops.fusion, fastops.comparison, fastops.backend)
    assert [name for module in modules for name in module.__all__ if not re.search(rf"`{name}\b", page)] == []


def test_the_support_table_has_each_op_once():
    assert sorted(op for ops, *_ in table("docs/api.md", "Support") for op in ops) == sorted(F.__all__)


@pytest.mark.cpu
def test_the_support_table_names_a_family_that_each_op_runs(monkeypatch):
    used, dispatch, cases = set(), Operator.run, {case.name: case for case in CASES}
    monkeypatch.setattr(Operator, "run", lambda op, *args: (used.add(op.family), dispatch(op, *args))[1])
    for ops, (family,), *_ in table("docs/api.md", "Support"):
        for op in ops:
            used.clear()
            tensors, call = cases[op].small.make(torch.float32, "cpu")
            call(cases[op].op, *tensors)
            assert family in used, op


def test_the_support_table_s_paths_are_those_in_the_sources():
    """The case table runs every op in all four dtypes. This adds which instructions each family has."""

    def text_of(family):
        return "".join(path.read_text() for path in (sources.CSRC / family).rglob("*.*"))

    for _, (family,), half, single, double in table("docs/api.md", "Support"):
        text = text_of(family)
        text += text_of("gemm") if '#include "gemm/' in text else ""
        sm90, sm80 = ["sm90"] * ("wgmma" in text), ["sm80"] * bool(re.search(r"ptx::mma\b", text))
        assert half == [*sm90, *sm80, "simt"], family
        has_tf32_wgmma = "rounds_to_tf32" in text and family != "moe"  # Only TMA rounds, and it cannot gather.
        assert single == [*sm90 * has_tf32_wgmma, *sm80 * ("allow_tf32" in text), "simt"], family
        assert double == ["simt"], family


def test_the_architecture_page_has_a_line_for_each_folder():
    files = [*(ROOT / "csrc").rglob("*.*"), *(ROOT / "fastops").rglob("*.py"), *(ROOT / "fastops").rglob("*.cuh")]
    folders = {str(path.parent.relative_to(ROOT)).removesuffix("/units") for path in files}
    listed = [folder for (folder,), _ in table("docs/architecture.md", "Folders")]
    assert sorted(listed) == sorted(folders | {"tests", "benchmarks", "examples", "docs"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", read(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(path), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], target
    assert page.name == "README.md" or f"({page.relative_to(ROOT)})" in read("README.md")
