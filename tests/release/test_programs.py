"""A program that a release saved with `torch.export.save` loads, runs and trains."""

from pathlib import Path

import pytest
import torch

from fastops.ops import aliases
from tests.release.programs import Models, results_of

FILES = sorted(Path(__file__).parent.glob("*/*.pt2"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_saved_program_gives_what_it_gave(path):
    ours, stored = results_of(torch.export.load(path)), torch.load(path.with_suffix(".pt"))
    torch.testing.assert_close(ours, stored, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_a_program_of_today_s_blocks_survives_saving(tmp_path):
    program = torch.export.export(Models(), (torch.randint(11, (2, 6)), torch.randn(16, 3, 8, 8)))
    assert "fastops.transformer_block" in str(program) and "fastops.normed_mlp" in str(program)
    torch.export.save(program, tmp_path / "models.pt2")
    torch.testing.assert_close(results_of(torch.export.load(tmp_path / "models.pt2"))[0], results_of(program)[0])


def test_the_files_name_every_alias():
    saved = b"".join(path.read_bytes() for path in FILES)
    names = [schema.partition("(")[0] for schema in aliases._ALIASES]
    assert names and [name for name in names if f"torch.ops.fastops.{name}.default".encode() not in saved] == []
