"""A program that a release saved with `torch.export.save` loads, runs and trains."""

from pathlib import Path

import pytest
import torch

from fastops.ops import aliases
from tests.release.programs import results_of

FILES = sorted(Path(__file__).parent.glob("*/*.pt2"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_saved_program_gives_what_it_gave(path):
    ours, stored = results_of(torch.export.load(path)), torch.load(path.with_suffix(".pt"))
    torch.testing.assert_close(ours, stored, rtol=1e-3, atol=1e-4)


def test_the_files_name_every_alias():
    saved = b"".join(path.read_bytes() for path in FILES)
    names = [schema.partition("(")[0] for schema in aliases._ALIASES]
    assert names and [name for name in names if f"torch.ops.fastops.{name}.default".encode() not in saved] == []
