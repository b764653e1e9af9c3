"""Projectors in a models folder and in presets."""

import subprocess
import sys

import gguf
import pytest
import typer

from ferrule.cli import presets, serve_flags
from ferrule.cli.app import app
from ferrule.server.router import projector_beside
from tests.media.files import data_url, noise, saved
from tests.models.vision_oracles import seen
from tests.server.router.test_process import routing


def write_header(path):
    """The name says what is wrong with a projector."""
    projector = "mmproj" in path.name
    writer = gguf.GGUFWriter(path, "clip" if projector else "llama")
    if projector:
        writer.add_string("clip.projector_type", "other" if "alien" in path.name else "idefics3")
        writer.add_uint32("clip.vision.projection_dim", 64 if "wide" in path.name else 32)
    else:
        writer.add_embedding_length(32)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


@pytest.mark.parametrize(
    ("model", "others", "expected"),
    [
        ("a-Q4_K_M", "b mmproj-a-Q8_0 mmproj-a-f16 mmproj-b-f16", "mmproj-a-f16"),
        ("A.Q4_0-00001-of-00002", "b a.mmproj-fp16", "a.mmproj-fp16"),
        ("a-UD-IQ2_M", "a-Q8_0 mmproj-F32 mmproj-model-F16", "mmproj-model-F16"),
        ("model", "mmproj-Seer-f16", "mmproj-Seer-f16"),
        ("a", "b mmproj-F16", None),
        ("a", "mmproj-b-F16", None),
        ("a", "a-mini mmproj-a-mini", None),
        ("a", "mmproj-b mmproj-c", None),
        ("alien", "mmproj-alien", None),
        ("wide", "mmproj-wide", None),
        ("a", "._mmproj-a", None),
    ],
)
def test_which_projector_goes_with_a_model(tmp_path, model, others, expected):
    for name in model, *others.split():
        write_header(tmp_path / f"{name}.gguf")
    found = projector_beside(tmp_path / f"{model}.gguf")
    assert found == (expected and tmp_path / f"{expected}.gguf")


def test_a_preset_or_a_flag_beats_the_folder(tmp_path):
    for name in "a", "b", "mmproj-a":
        write_header(tmp_path / f"{name}.gguf")

    def options(text, *flags):
        (file := tmp_path / "presets.ini").write_text(text)
        serve = typer.main.get_command(app).commands["serve"]
        invocation = serve.make_context("serve", [*flags])
        entries = presets.catalog(invocation, tmp_path, file, serve_flags.FRONT).values()
        for entry in entries:
            given = serve.make_context("serve", [*entry.flags]).params
            assert entry.mmproj == (not given["no_mmproj"] and given["mmproj"])
        return [entry.mmproj for entry in entries]

    path = str(tmp_path / "mmproj-a.gguf")
    assert options("") == [path, None]
    assert options("[*]\nno-mmproj = true\n[b]\nmmproj = mmproj-a.gguf") == [False, path]
    assert options("[b]\nmm = mmproj-a.gguf\nmmdev = host", "--no-mmproj") == [False, False]


@pytest.mark.slow
def test_a_router_advertises_what_its_children_accept(tmp_path):
    source = seen("smolvlm").source
    for name, flags in {"seer": ["--type", "f16"], "mmproj-seer": ["--mmproj"]}.items():
        command = [sys.executable, "-m", "ferrule", "convert", source, tmp_path / f"{name}.gguf"]
        subprocess.run([*command, *flags], check=True, capture_output=True)
    (tmp_path / "bare.gguf").symlink_to("seer.gguf")
    for name in "folder", "off":
        (tmp_path / name).symlink_to(source)
    (tmp_path / "presets.ini").write_text("[off]\nno-mmproj = true")
    padded = data_url(saved(noise(9, 9)) + bytes(13 << 20))
    with routing(tmp_path, "--models-preset", tmp_path / "presets.ini") as router:
        models = router.call("/v1/models")[1]["data"]
        listed = {x["id"]: "image" in x["architecture"]["input_modalities"] for x in models}
        assert listed == {"bare": False, "folder": True, "off": False, "seer": True}
        for name, sees in listed.items():
            url = padded if sees else data_url(saved(noise(9, 9)))
            message = {"role": "user", "content": [{"type": "image_url", "image_url": url}]}
            body = {"model": name, "messages": [message], "max_tokens": 1}
            assert router.call("/v1/chat/completions", body)[0] == (200 if sees else 400)
            assert router.call(f"/props?model={name}")[1]["modalities"]["vision"] == sees
