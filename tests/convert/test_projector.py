"""`ferrule convert --mmproj`, and what the other commands say of a projector."""

import numpy as np
import pytest
from typer.testing import CliRunner

from ferrule import runtime
from ferrule.cli.app import app
from ferrule.weights import open_checkpoint
from ferrule.weights.source import open_projector
from tests.models.vision_oracles import seen


def command(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)])


@pytest.mark.parametrize(("kind", "bound"), [("f16", 2**-11), ("q8_0", 2**-7)])
def test_a_converted_projector_is_its_folders_but_for_rounding(tmp_path, kind, bound):
    case, path = seen("smolvlm"), tmp_path / "mmproj.gguf"
    assert command("convert", case.source, path, "--mmproj", "--type", kind).exit_code == 0
    types = {name: x.dtype.name for name, x in open_checkpoint(path).tensors.items()}
    assert types["v.blk.0.ffn_up.weight"] == types["mm.model.fc.weight"] == kind
    assert types["v.patch_embd.weight"] == types["v.position_embd.weight"] == "f32"
    written, own = open_projector(path), open_projector(case.source)
    for key in (key for key in own.metadata if key.startswith("clip.")):
        assert written.metadata[key] == pytest.approx(own.metadata[key])
    for name, weight in own.tensors.items():
        error = np.abs(written.tensors[name].values() - weight.values()).max()
        assert error <= bound * np.abs(weight.values()).max()
    with runtime.load(case.source, "cpu", mmproj=path, threads=1) as model:
        assert model.chat(case.messages, max_tokens=1).prompt == case.ids
    assert "give it to a model as --mmproj" in command("inspect", path).output
    again = command("convert", path, tmp_path / "again.gguf", "--mmproj")
    assert "no folder of safetensors with an encoder" in str(again.exception)


def test_explain_shows_the_projectors_plan(tmp_path):
    arguments = "explain", seen("smolvlm").source, "--backend", "cpu"
    output = command(*arguments, "--html", tmp_path / "page.html").output
    assert "Projector: up to 4 rows" in output and "idefics3" in output
    assert "Projector" in (tmp_path / "page.html").read_text()
    assert "Projector" not in command(*arguments, "--no-mmproj").output
