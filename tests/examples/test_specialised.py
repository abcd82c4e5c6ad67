import re
import zlib

import pytest

from examples import graph_embedding, radiance_field
from tests.examples.running import run_example


def test_the_radiance_field_learns_the_scene(device, tmp_path, monkeypatch, capsys):
    for name, value in {"PIXELS": 24, "RAYS": 256, "SAMPLES": 16}.items():
        monkeypatch.setattr(radiance_field, name, value)
    run_example(monkeypatch, radiance_field, "--out", tmp_path / "view.png", "--steps", 150, "--device", device)
    assert float(re.search(r"(\S+) dB", capsys.readouterr().out)[1]) > 17
    pixels = zlib.decompressobj().decompress((tmp_path / "view.png").read_bytes().partition(b"IDAT")[2])
    assert len(pixels) == 24 * (1 + 2 * 24 * 3)


def test_the_embedding_finds_held_out_links(device, monkeypatch, capsys):
    run_example(monkeypatch, graph_embedding, "--nodes", 5000, "--steps", 30, "--device", device)
    before, after = map(float, re.findall(r"(\S+)%", capsys.readouterr().out))
    assert before < 85 and after > 90  # Averaging over neighbours does some of the work untrained.


@pytest.mark.parametrize(
    ("example", "arguments"),
    [
        (radiance_field, ["--out", "no/such/folder.png"]),
        (radiance_field, ["--steps", 0]),
        (graph_embedding, ["--nodes", 5]),
    ],
)
def test_bad_arguments_are_refused(example, arguments, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        run_example(monkeypatch, example, *arguments)
    assert f"error: {arguments[0]} must" in capsys.readouterr().err
